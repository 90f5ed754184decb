"""Request in, reply out. A transport makes one attempt: retries are the driver's."""
