"""`--mode=report`: a page, a CSV and a LaTeX table for a run or a workdir."""

from typing import Any

from vdm.errors import UserError
from vdm.io import storage, tables
from vdm.io.logs import log
from vdm.io.storage import DEFAULT_WORKDIR, AnyPath
from vdm.reports import comparing, page, reading
from vdm.runs import finding
from vdm.runs.record import Record
from vdm.sweeps.trial_store import TrialStore


def run(runs_in: str | None, output: str | None, overwrite: bool) -> dict[str, Any]:
    folder = storage.as_path(runs_in or DEFAULT_WORKDIR)
    problems = TrialStore(folder).failures()
    if not (records := _records(folder, problems)):
        why = problems[0] if problems else "Name a run or a workdir with --workdir."
        raise UserError(f"There is no run in {folder}. {why}")
    targets = _targets(storage.as_path(output) if output else folder, overwrite)

    runs = []
    for record in records:
        name = str(record.run_dir).removeprefix(str(folder)).strip("/") or folder.name
        try:
            runs.append(found := reading.read(record, name))
            problems += [f"{name}: {problem}" for problem in dict.fromkeys(found.problems)]
        except OSError as error:
            problems.append(f"{name} couldn't be read: {storage.reason(error)}.")
    if not runs:
        raise UserError(problems[-1])
    for problem in (problems := list(dict.fromkeys(problems))):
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


def _records(folder: AnyPath, problems: list[str]) -> list[Record]:
    """Returns the runs in a folder, and in the workdirs within it."""
    found = finding.runs_in(folder, on_damage=problems.append)
    searched = {str(x) for run in found for x in (run.run_dir, run.run_dir.parent)}
    for inner in (folder / name for name in storage.names_in(folder)):
        if str(inner) not in searched and inner.is_dir():
            found += finding.runs_in(inner, on_damage=problems.append)
    return found


def _targets(output: AnyPath, overwrite: bool) -> dict[str, AnyPath]:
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


def _latex(table: comparing.Comparison) -> bytes:
    def cells(row: comparing.SettingRow) -> list[str]:
        values = (row.setting[key] for key in table.keys)
        pairs = [(row.mean, row.spread), *(row.others.get(x, (None, None)) for x in table.others)]
        figures = (page.with_spread(*pair) for pair in pairs)
        return [str(row.number), *values, row.metric, *figures, str(row.seeds), row.figure]

    header = ["setting", *table.keys, "metric", "mean ± spread", *table.others, "seeds", "figure"]
    return tables.latex_bytes(header, map(cells, table.rows))
