"""Every page and form of the console."""

from dandyroll_gateway.console import assets, checking, downloads, records, sign_in, verifying

routes = [route for part in (assets, sign_in, records, downloads, checking, verifying) for route in part.routes]
