from typing import TYPE_CHECKING, Any

import click

from dandyroll_gateway.cli._detecting import SearchOptions, inputs_of, progress, search_options

if TYPE_CHECKING:
    from dandyroll_engine.detect import Candidate
    from dandyroll_engine.detect.calibration import Calibration


@click.command()
@search_options
@click.option("--tokens", type=click.IntRange(25), default=200, show_default=True, help="The length of a passage.")
@click.option("--dry-run", is_flag=True, help="Measure, but store nothing.")
@click.option("--format", "form", type=click.Choice(["table", "json"], case_sensitive=False), default="table")
def command(tokens: int, dry_run: bool, form: str, **given: Any) -> None:
    """Measure each key's false-positive rate on your own unmarked text.

    The thresholds go into keys/ID.calibration.json, and detection uses them from then on.
    The 1% level needs 100 passages, and the 0.1% level 1,000; ten times as many are better.
    """
    import msgspec

    from dandyroll_engine.detect import DetectionError
    from dandyroll_engine.detect.calibration import store_calibration
    from dandyroll_gateway.attribution.search import Question, question_of
    from dandyroll_gateway.audit.words import printable
    from dandyroll_gateway.corpus.calibration import calibrators_for
    from dandyroll_gateway.documents.files import read_document

    with SearchOptions(given, {}).open() as search:
        selection = search.selection(Question(**{name: given[name] for name in ("tenant", "key", "model")}))
        candidates, untested = search.catalogue.candidates(search.catalogue.narrowed(selection), for_text=True)
        for problem in untested:
            click.echo(f"Not calibrated: {problem}", err=True)
        if not (calibrators := calibrators_for(candidates, tokens, search.options)):
            raise DetectionError("there is no key to calibrate")
        inputs = inputs_of(given)
        with progress(sum(each.size or 0 for each in inputs) or None, "texts") as advance:
            for row in (row for each in inputs for row in each.rows(given["text_field"], given["jsonl"])):
                advance(row.size, 1)
                try:
                    content = read_document(*row.file).text if row.file else question_of(row).content
                except DetectionError as error:
                    click.echo(printable(f"Skipped {row.source}: {error}"), err=True)
                    continue
                try:
                    for calibrator in calibrators:
                        calibrator.add(row.source, content)
                except DetectionError as error:
                    raise DetectionError(printable(f"{row.source}: {error}")) from None
        results = [result for calibrator in calibrators for result in calibrator.calibrations()]

        if form == "json":
            for candidate, calibration in results:
                click.echo(msgspec.json.encode({"key": candidate.mark.key} | msgspec.structs.asdict(calibration)))
        else:
            _print_table(results)
        if not dry_run:
            for candidate, calibration in results:
                store_calibration(search.catalogue.keys_folder, candidate.mark.key, calibration)
            click.echo(f"Stored the thresholds in {search.catalogue.keys_folder}.", err=True)


def _print_table(results: list[tuple["Candidate", "Calibration"]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("Key", "Scheme", "Passages", "Nominal", "Measured", "95% interval", "Threshold", box=box.SIMPLE_HEAD)
    for candidate, calibration in results:
        for level in reversed(calibration.levels):
            table.add_row(
                candidate.mark.key,
                calibration.scheme,
                f"{calibration.passages:,}",
                f"{level.nominal:.1%}",
                f"{level.false_positives / calibration.passages:.2%}",
                "{:.2%} to {:.2%}".format(*level.interval),
                f"{level.threshold:.2g}" if level.threshold else "too few passages",
            )
    Console(width=160).print(table)
