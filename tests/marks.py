import pytest

slow_on_s3 = pytest.mark.parametrize(
    "root",
    [
        *("disk", "rrfs"),
        *(pytest.param(name, marks=pytest.mark.long) for name in ("s3", "gcs", "webhdfs")),
        pytest.param("ceph", marks=pytest.mark.system),
    ],
    indirect=True,
)
"""In place of the `root` fixture's own stores."""
