"""The places that hold files, all behind one interface."""

import os
import pkgutil
from functools import lru_cache

from rayreduce.fs.stores.base import Entry, Store
from rayreduce.fs.stores.local import LocalStore
from rayreduce.fs.uris import Address, address_of

__all__ = ["Entry", "Store", "store_of"]

# Each loads on first use: their libraries are slow to import, and rrfs is a higher layer.
_STORES = {
    "rrfs": "rayreduce.blockstore.store:RrfsStore",
    "s3": "rayreduce.fs.stores.s3:S3Store",
    "gs": "rayreduce.fs.stores.gcs:GcsStore",
    "http": "rayreduce.fs.stores.http:HttpStore",
    "https": "rayreduce.fs.stores.http:HttpStore",
    "webhdfs": "rayreduce.fs.stores.webhdfs:WebHdfsStore",
    "swebhdfs": "rayreduce.fs.stores.webhdfs:WebHdfsStore",
}
_ANY_OTHER = "rayreduce.fs.stores.arrow:ArrowStore"
# The environment variables that give a store's address and the user's credentials.
_SETTINGS = {
    "s3": (
        *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"),
        *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_ROLE_ARN", "AWS_CA_BUNDLE"),
    ),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUD_STORAGE_EMULATOR_ENDPOINT"),
    "webhdfs": ("HADOOP_USER_NAME",),
    "swebhdfs": ("HADOOP_USER_NAME",),
}

_LOCAL = LocalStore()


def store_of(location: str) -> Store:
    """The store of an absolute location, as this process's environment now describes it."""
    if (address := address_of(location)) is None:
        return _LOCAL
    settings = tuple(map(os.environ.get, _SETTINGS.get(address.scheme, ())))
    return _connect(address, settings, os.getpid())


def variables_for(scheme: str) -> tuple[str, ...]:
    """The names of the environment variables for this scheme that are set in this process."""
    return tuple(name for name in _SETTINGS.get(scheme, ()) if name in os.environ)


@lru_cache(64)
def _connect(address: Address, settings: object, process: int) -> Store:
    store: Store = pkgutil.resolve_name(_STORES.get(address.scheme, _ANY_OTHER))(address)
    return store
