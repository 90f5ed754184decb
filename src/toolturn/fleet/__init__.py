"""Many prompts through the one driver: jobs, a shared cost cap, and rounds of batches."""
