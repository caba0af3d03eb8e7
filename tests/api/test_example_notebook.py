"""The example notebook, executed in a real kernel with the published weights."""

import nbformat
import pyarrow.parquet as pq
from nbclient import NotebookClient

from tests.support.helpers import ROOT

NOTEBOOK_PATH = ROOT / "examples/posts_to_training_set.ipynb"


def get_printed_text(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_notebook_loads_a_cleaned_training_set_and_a_rerun_skips_the_work(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    [run_cell] = [cell for cell in cells if "synvis.run(" in cell.source]
    notebook.cells.append(nbformat.v4.new_code_cell(run_cell.source))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    first_log, second_log = map(get_printed_text, (run_cell, notebook.cells[-1]))
    assert "(72 images computed now)" in first_log and "(0 images computed now)" in second_log
    assert first_log.count("[extract]") == second_log.count("[extract]") == 1
    assert "Warning:" not in first_log
    [summary_cell] = [cell for cell in cells if cell.source == "results"]
    assert "data:image/webp" in summary_cell.outputs[0].data["text/html"]

    exported = pq.read_table(tmp_path / "training-set/metadata.parquet").to_pandas()
    assert len(exported) >= 70 and 1031 not in set(exported.post_id)  # coins, tagged #lawn
    label_by_post = exported.set_index("post_id").label
    assert label_by_post[1007] == label_by_post[1009]  # coffee_cup and cup_of_coffee
    assert f"{len(exported)} images in" in get_printed_text(cells[-1])
    assert "[16, 3, 128, 128]" in get_printed_text(cells[-1])
