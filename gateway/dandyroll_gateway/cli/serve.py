from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option


@click.command()
@config_option
@click.option("--listen", metavar="HOST:PORT", help="Overrides `listen` in dandyroll.yaml.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, show_default=True, help="Processes; one a core.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"], False), default="info")
def command(folder: Path, listen: str | None, workers: int, log_level: str) -> None:
    """Run the gateway."""
    from dandyroll_gateway.ledger.embedded import EmbeddedServerError
    from dandyroll_gateway.server.supervisor import StartError, Supervisor
    from dandyroll_gateway.telemetry import configure_logs
    from dandyroll_policies.config import load_config
    from dandyroll_policies.settings import parse_address

    config = load_config(folder)
    try:
        address = parse_address(listen) if listen else config.settings.listen
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    configure_logs(log_level)
    try:
        Supervisor(config, log_level).run(address, workers)
    except (StartError, EmbeddedServerError) as error:
        raise click.ClickException(str(error)) from None
