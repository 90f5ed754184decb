"""toolturn beside its peers, against a loopback server. Run `python -m bench --help`."""
