"""The console: the audit and the detector as pages, for auditors. It changes no policy."""
