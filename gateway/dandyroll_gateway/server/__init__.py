"""The processes of `dandyroll serve`: a supervisor that holds the sockets, and its workers."""
