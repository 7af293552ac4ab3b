"""Helper threads and processes, and the supervisor that notices when one fails or hangs."""
