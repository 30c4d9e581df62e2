"""The console: the audit and the detector as web pages. It changes no policy."""

from aiohttp import web


def add_to(app: web.Application) -> None:
    # Imported here, so that a job's process can load `rendering` without the whole gateway.
    from dandyroll_gateway.console import checking, pages, records, sessions, verifying
    from dandyroll_gateway.gateway import ERROR_PAGE

    app[ERROR_PAGE] = pages.error_page
    for module in (pages, sessions, records, checking, verifying):
        app.add_routes(module.routes)
