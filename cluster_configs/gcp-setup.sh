#!/usr/bin/env bash
# Run once: the network, the image repository and the two accounts that gcp.yaml names.
# usage: gcp-setup.sh PROJECT BUCKET YOUR_ADDRESS/32
set -euo pipefail
project=$1 bucket=$2 ssh_range=$3 nodes=10.77.0.0/20
export CLOUDSDK_CORE_PROJECT=$project

gcloud compute networks create synvis --subnet-mode custom
gcloud compute networks subnets create synvis --network synvis --region us-central1 --range $nodes
gcloud compute firewall-rules create synvis-ssh --network synvis --allow tcp:22 --source-ranges "$ssh_range"
gcloud compute firewall-rules create synvis-nodes --network synvis --allow all --source-ranges $nodes

gcloud artifacts repositories create synvis --repository-format docker --location us-central1

account() { echo "synvis-$1@$project.iam.gserviceaccount.com"; }
for role in head worker; do
    gcloud iam service-accounts create "synvis-$role"
    gcloud storage buckets add-iam-policy-binding "gs://$bucket" \
        --member "serviceAccount:$(account $role)" --role roles/storage.objectUser
    gcloud artifacts repositories add-iam-policy-binding synvis --location us-central1 \
        --member "serviceAccount:$(account $role)" --role roles/artifactregistry.reader
done
gcloud projects add-iam-policy-binding "$project" \
    --member "serviceAccount:$(account head)" --role roles/compute.instanceAdmin.v1
gcloud iam service-accounts add-iam-policy-binding "$(account worker)" \
    --member "serviceAccount:$(account head)" --role roles/iam.serviceAccountUser
