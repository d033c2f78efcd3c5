"""The settings that Daft runs with, on one machine or on several hosts."""

# Daft reports each import and each query to its makers, unless every process is told not to. So
# these must be set before Daft is imported, and before Ray's workers start.
ENVIRON = {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}


def run_on_ray(shuffle_folder: str, compression: str) -> None:
    """Use the Ray that this process has joined."""
    import daft

    daft.set_runner_ray()
    daft.set_execution_config(
        shuffle_algorithm="flight_shuffle",
        flight_shuffle_compression=compression,
        flight_shuffle_dirs=[shuffle_folder],
    )
