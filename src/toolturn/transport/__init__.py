"""Request in, stream bytes out. Transports never retry: the driver does."""
