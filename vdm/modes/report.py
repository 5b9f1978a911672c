"""`--mode=report`: a page, a CSV and a LaTeX table for a run or a workdir."""

from typing import Any

from vdm import storage, tables
from vdm.errors import UserError
from vdm.logs import log
from vdm.modes.request import DEFAULT_WORKDIR
from vdm.reports import comparing, page, reading
from vdm.runs import finding
from vdm.storage import Place
from vdm.sweeps.ledger import Ledger


def run(runs_in: str | None, output: str | None, overwrite: bool) -> dict[str, Any]:
    folder, problems = storage.place(runs_in or DEFAULT_WORKDIR), list[str]()
    records = finding.runs_in(folder, on_damage=problems.append)
    if not records:
        raise UserError(f"There is no run in {folder}. Name a run or a workdir with --workdir.")
    targets = _targets(storage.place(output) if output else folder, overwrite)

    runs = []
    for record in records:
        name = str(record.run_dir).removeprefix(str(folder)).strip("/") or folder.name
        try:
            runs.append(found := reading.read(record, name))
            problems += [f"{name}: {problem}" for problem in dict.fromkeys(found.problems)]
        except OSError as error:
            problems.append(f"{name} couldn't be read: {storage.reason(error)}.")
    if not runs:
        raise UserError(problems[0])
    problems += Ledger(folder).failures()
    for problem in problems:
        log.warning(problem)

    table = comparing.compare(runs)
    storage.write(targets["html"], page.html(folder.name, table, problems))
    storage.write(targets["csv"], tables.csv_bytes(table.header(), table.cells()))
    storage.write(targets["tex"], _latex(table))
    files = {
        "output": str(targets["html"]),
        "csv": str(targets["csv"]),
        "latex": str(targets["tex"]),
    }
    return files | {"runs": len(runs), "rows": len(table.rows), "problems": problems}


def _targets(output: Place, overwrite: bool) -> dict[str, Place]:
    """An earlier report is replaced, but nothing else unasked."""
    is_file = output.name.endswith(".html")
    folder = storage.writable_dir(output.parent if is_file else output, "--output")
    stem = output.name.removesuffix(".html") if is_file else "report"
    targets = {ending: folder / f"{stem}.{ending}" for ending in ("html", "csv", "tex")}
    is_ours = targets["html"].is_file() and page.MARK.encode() in targets["html"].read_bytes()
    for target in targets.values():
        if target.is_dir() or (target.exists() and not (is_ours or overwrite)):
            raise UserError(f"{target} is no report. Choose another --output, or add --overwrite.")
    return targets


def _latex(table: comparing.Table) -> bytes:
    def cells(row: comparing.Row) -> list[str]:
        mean = page.number(row.mean) + (
            f" ± {page.number(row.spread, 2)}" * (row.spread is not None)
        )
        values = (row.setting[key] for key in table.keys)
        return [str(row.number), *values, row.metric, mean, str(row.seeds), row.figure]

    header = ["setting", *table.keys, "metric", "mean ± spread", "seeds", "figure"]
    return tables.latex_bytes(header, map(cells, table.rows))
