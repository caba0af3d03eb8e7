#!/bin/sh
# Adds the manifests in a directory to an output, then exports the training set.
# usage: daily_update.sh INCOMING_DIRECTORY OUTPUT_DIRECTORY EXPORT_FILE
# It prints only warnings and errors, which cron mails. A failure leaves the previous export.
set -eu
incoming_directory=$1 output_directory=$2 export_file=$3

# A manifest that the output already has adds nothing, so a missed day is added on the next one.
set --
for manifest in "$incoming_directory"/*.csv; do
    set -- "$@" --input "$manifest"
done
synvis run --append "$@" --output "$output_directory" --max-failed 0.05 --quiet > /dev/null
synvis export manifest --results "$output_directory" --output "$export_file" --overwrite --quiet > /dev/null
