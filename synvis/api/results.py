"""The API's results: the queries of `lookup`, with exports, data frames and a notebook summary."""

import html
from typing import TYPE_CHECKING, Any

from synvis.api.arguments import Location, convert_argument, convert_options
from synvis.api.invocation import report_job
from synvis.errors import SynvisError, require
from synvis.jobs import registry
from synvis.jobs.export.settings import ExportKind, ExportSettings
from synvis.lookup import results as lookup
from synvis.review.training_options import TrainingSetOptions
from synvis.review.training_set import TrainingSet
from synvis.store import storage
from synvis.store.dataframes import convert_to_pandas, convert_to_polars

if TYPE_CHECKING:
    import pandas
    import polars


class Results(lookup.Results):
    """The output directory of `synvis run` or of one job, or several such directories.

    Labels and tags may be given in any letter case and spacing. An unknown one raises SynvisError,
    which lists similar spellings.
    """

    def to_pandas(self, name: str) -> pandas.DataFrame:
        """Return `table(name)` as a pandas DataFrame."""
        return convert_to_pandas(self.table(name))

    def to_polars(self, name: str) -> polars.DataFrame:
        """Return `table(name)` as a Polars DataFrame."""
        return convert_to_polars(self.table(name))

    def training_set(self, **options: Any) -> TrainingSet:
        """Return the rows that `export` keeps and drops. `options` are those of `export`."""
        return super().training_set(**convert_options(TrainingSetOptions, options))

    def export(self, format: ExportKind, output: Location, **options: Any) -> str:
        """Write an export as `synvis export` does, and return its absolute path or URI.

        `options` are those of `synvis export --help`, with underscores, as `min_score=0.5`.
        """
        require(
            len(self._directories) == 1,
            "`export` reads one directory; open the parent directory of the jobs' outputs",
        )
        for name in ("kind", "results"):
            require(name not in options, f"`{name}` is not an option of `export` in Python")
        settings = ExportSettings(
            convert_argument("format", format, ExportKind),
            results=self._directories[0],
            **convert_options(ExportSettings, options | {"output": output}),
        )
        with report_job():
            registry.run_job("export", settings)
        return storage.locate_output(settings.output)

    def __repr__(self) -> str:
        jobs = ", ".join(output.job for output in self._outputs.list_outputs())
        return f"<synvis.Results in {', '.join(self._directories)}: {jobs}>"

    @lookup.reload_if_changed
    def _render_summary(self) -> str:
        from synvis.report.notebook_summary import render_summary

        return render_summary(self._outputs)

    def _repr_html_(self) -> str:
        try:
            return self._render_summary()
        except (SynvisError, OSError) as error:  # stale, unfinished or deleted outputs
            return f"<p>{html.escape(repr(self))}</p><p>{html.escape(str(error))}</p>"


def open_results(folder: Location = "synvis-output", *more: Location) -> Results:
    """Open `folder` and `more`, output directories of `run` or of single jobs, for queries."""
    return Results(folder, *more)
