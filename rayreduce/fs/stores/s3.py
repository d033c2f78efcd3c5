"""S3, through botocore: Arrow's client gives no ETags, and cannot leave an upload open."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, cast

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

from rayreduce.errors import RayReduceError
from rayreduce.fs.ranges import RangeFile
from rayreduce.fs.stores.base import Entry, Store, changed, file_or_prefix, with_folders
from rayreduce.fs.stores.uploads import Upload, UploadWriter, content_md5
from rayreduce.fs.threads import REQUESTS
from rayreduce.fs.uris import Address, join, path_of

_DELETED_AT_ONCE = 1000
# Seconds before missing credentials are looked for again: their service may have been down.
_RECONNECT_SECONDS = 60


class PreconditionFailed(OSError):
    """An object is at another version than the request named."""


def _client(address: Address, is_patient: bool = True) -> tuple[Any, bool]:
    """A client, and whether it found no credentials."""
    options = address.options("region", "endpoint_override", "scheme", "force_virtual_addressing")
    session = botocore.session.get_session()
    # We never use the timestamps, and parsing them is most of the cost of a listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    user, secret = address.credentials
    if secret:
        session.set_credentials(user, secret)
    endpoint = options.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    has_no_keys = user != "anonymous" and session.get_credentials() is None
    is_virtual = options.get("force_virtual_addressing", "").lower() in ("true", "1")
    config = Config(
        signature_version=UNSIGNED if user == "anonymous" or has_no_keys else None,
        s3={"addressing_style": "virtual"} if is_virtual else None,
        max_pool_connections=4 * REQUESTS,
        retries={"mode": "standard", "total_max_attempts": 5 if is_patient else 2},
        connect_timeout=10 if is_patient else 3,
        # Servers other than Amazon's may not know its newer checksums. All know Content-MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    region = options.get("region") or os.environ.get("AWS_REGION")
    client = session.create_client("s3", region, endpoint_url=endpoint, config=config)
    client.meta.events.register_last("before-call.s3", _adjust)
    return client, has_no_keys


def _adjust(params: dict[str, Any], model: Any, **_: Any) -> None:
    params["headers"].pop("Expect", None)  # it costs every upload a round trip
    if model.name == "DeleteObjects":
        params["headers"]["Content-MD5"] = content_md5(params["body"])


class S3Store(Store):
    has_folders = False

    def __init__(self, address: Address, is_patient: bool = True) -> None:
        self.bucket, self._address, self._is_patient = address.host, address, is_patient
        self._connect()

    def _connect(self) -> None:
        self._connected = time.monotonic()
        try:
            self._client, self._has_no_keys = _client(self._address, self._is_patient)
        except (BotoCoreError, ValueError) as error:
            raise RayReduceError(f"Cannot open s3://{self.bucket}: {error}") from None
        self.is_amazon = ".amazonaws.com" in self._client.meta.endpoint_url

    def probe(self, location: str) -> None:
        S3Store(self._address, is_patient=False).stat(location)

    @staticmethod
    def key(location: str) -> str:
        return path_of(location)[1:]

    def ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        try:
            with self._translated(arguments.get("Key") or arguments.get("Prefix", "")):
                return dict(getattr(self._client, method)(Bucket=self.bucket, **arguments))
        except PermissionError:
            if not self._has_no_keys or time.monotonic() < self._connected + _RECONNECT_SECONDS:
                raise
        self._connect()
        return self.ask(method, **arguments)

    @contextmanager
    def _translated(self, key: str) -> Iterator[None]:
        location = f"s3://{self.bucket}/{key}"
        try:
            yield
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if (code := error.response.get("Error", {}).get("Code")) == "NoSuchBucket":
                raise RayReduceError(
                    f"There is no bucket s3://{self.bucket}. Check its name."
                ) from None
            kinds = {403: PermissionError, 404: FileNotFoundError, 412: PreconditionFailed}
            kind = FileNotFoundError if code == "NoSuchUpload" else kinds.get(status, OSError)
            error_type = NotImplementedError if status == 501 else kind
            raise error_type(f"{location}: {error}") from None
        except ParamValidationError as error:
            raise RayReduceError(f"{location} is no name for S3. {error}") from None
        except BotoCoreError as error:
            raise ConnectionError(f"{location}: {error}") from None

    def file(self, location: str) -> Entry | None:
        if not (key := self.key(location)):
            return None
        try:
            found = self.ask("head_object", Key=key)
        except FileNotFoundError:
            return None
        except PermissionError:
            # Amazon also answers so for a missing key, if the user may list only a prefix.
            if self._is_listed(location):
                raise
            return None
        return Entry(location, found["ContentLength"], version=found["ETag"].strip('"'))

    def stat(self, location: str) -> Entry | None:
        def ask(question: Callable[[str], Any]) -> Any:
            try:
                return question(location)
            except PermissionError as denial:
                return denial

        if location.endswith("/"):
            return file_or_prefix(location, None, self._is_prefix(location))
        file, is_prefix = self.each(ask, [self.file, self._is_prefix])
        if isinstance(is_prefix, PermissionError):  # a policy may allow reading and no listing
            if not isinstance(file, Entry):
                raise is_prefix
            return file
        if isinstance(file, PermissionError):  # a policy for `name/` does not cover `name`
            if not is_prefix and ask(self._is_listed) is True:
                raise file
            file = None
        return file_or_prefix(location, file, is_prefix)

    def _is_prefix(self, location: str) -> bool:
        prefix = self.key(join(location, ""))
        return "Contents" in self.ask("list_objects_v2", Prefix=prefix, MaxKeys=1) or not prefix

    def _is_listed(self, location: str) -> bool:
        first = self.ask("list_objects_v2", Prefix=self.key(location), MaxKeys=1)
        return any(each["Key"] == self.key(location) for each in first.get("Contents", ()))

    def listing(self, folder: str, recursive: bool) -> Iterator[tuple[str, Entry]]:
        if recursive:
            return with_folders(folder, self._keys(folder, "", {}), True)
        return self._keys(folder, "", {"Delimiter": "/"})

    def _keys(self, folder: str, below: str, query: dict[str, str]) -> Iterator[tuple[str, Entry]]:
        prefix, page = self.key(join(folder, "")), dict[str, str]()
        while True:
            answer = self.ask("list_objects_v2", Prefix=prefix + below, **query, **page)
            for found in answer.get("Contents", ()):
                name = found["Key"].removeprefix(prefix)
                if name and not name.endswith("/"):
                    version = found["ETag"].strip('"')
                    yield name, Entry(join(folder, name), found["Size"], version=version)
                elif not query:
                    yield name.rstrip("/"), Entry(join(folder, name), 0, is_folder=True)
            for found in answer.get("CommonPrefixes", ()):
                name = found["Prefix"].removeprefix(prefix)
                if name.strip("/"):
                    yield name[:-1], Entry(join(folder, name[:-1]), 0, is_folder=True)
                else:  # a double slash makes a folder with no name: list its files as this folder's
                    yield from self._keys(folder, name, query)
            if not answer.get("IsTruncated"):
                return
            page = {"ContinuationToken": answer["NextContinuationToken"]}

    def open(self, file: Entry) -> RangeFile:
        return RangeFile(partial(self._fetch, file), file.size)

    def _fetch(self, file: Entry, start: int, stop: int) -> bytes:
        key, span = self.key(file.location), f"bytes={start}-{stop - 1}"
        try:
            answer = self.ask("get_object", Key=key, Range=span, IfMatch=f'"{file.version}"')
            with self._translated(key), answer["Body"] as body:
                if answer["ETag"].strip('"') == file.version:
                    return bytes(body.read())
        except OSError:
            if (now := self.file(file.location)) and now.version == file.version:
                raise
        raise changed(file.location)

    def create(self, location: str) -> BinaryIO:
        begin, whole = partial(Upload.begin, self, location), partial(self.write, location)
        return cast(BinaryIO, UploadWriter(begin, whole, Upload.complete))

    def write(self, location: str, data: bytes) -> None:
        self.ask("put_object", Key=self.key(location), Body=data, ContentMD5=content_md5(data))

    def make_folder(self, location: str, *, parents: bool) -> None:
        """Do nothing: a folder exists as soon as a key starts with its name."""

    def delete(self, location: str) -> None:
        with suppress(FileNotFoundError):
            self.ask("delete_object", Key=self.key(location))

    def delete_unchanged(self, file: Entry) -> None:
        try:
            self.ask("delete_object", Key=self.key(file.location), IfMatch=f'"{file.version}"')
        except (FileNotFoundError, PreconditionFailed):
            pass
        except NotImplementedError:
            super().delete_unchanged(file)

    def delete_all(self, locations: Sequence[str]) -> None:
        def delete(start: int) -> None:
            keys = [{"Key": self.key(each)} for each in locations[start:][:_DELETED_AT_ONCE]]
            answer = self.ask("delete_objects", Delete={"Objects": keys, "Quiet": True})
            for error in answer.get("Errors", ()):
                if error["Code"] != "NoSuchKey":
                    raise OSError(f"Cannot delete s3://{self.bucket}/{error['Key']}: {error}")

        list(self.each(delete, range(0, len(locations), _DELETED_AT_ONCE)))

    def keys(self, folder: str) -> list[Entry]:
        """Every key under a folder, including the folder markers that other clients make."""
        return [entry for _, entry in self._keys(folder, "", {})]

    def delete_tree(self, folder: str) -> None:
        self.delete_all([entry.location for entry in self.keys(folder)])
