"""Signs a launch's Bedrock requests for the proxy, in the process of `squeezr run --`.

The AWS secret key never reaches the shared proxy or the store. The signer ends with its launch, and outlives a restart
of the proxy. The two authenticate each other with a key in the launch's route.
"""

import os
import secrets
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener, answer_challenge, deliver_challenge
from typing import Any

import msgspec

from squeezr_addons.errors import SqueezrError
from squeezr_addons.store.tables import SignerAddress

_HOST = "127.0.0.1"
_BACKLOG = 64
_LONG_TERM_KEY_PREFIX = "AKIA"
_HANDSHAKE_TIMEOUT_SECONDS = 10
_SIGNING_TIMEOUT_SECONDS = 120
_CONNECTION_ERRORS = (OSError, EOFError, AuthenticationError, msgspec.DecodeError)


class SigningRequest(msgspec.Struct, frozen=True):
    method: str
    url: str
    headers: dict[str, str]
    """The headers to sign. `x-amz-content-sha256` represents the body."""
    service: str
    region: str
    access_key_id: str
    """The key with which the client signed."""


class _SigningResponse(msgspec.Struct, frozen=True):
    headers: dict[str, str] = {}
    error: str = ""


def request_signature(address: SignerAddress, request: SigningRequest) -> dict[str, str]:
    """Return the signed headers for `request`, with names in lower case. Raise SqueezrError if it cannot be signed."""
    key = bytes.fromhex(address.key)
    try:
        with Client((_HOST, address.port)) as connection:
            if not connection.poll(_HANDSHAKE_TIMEOUT_SECONDS):
                raise TimeoutError
            answer_challenge(connection, key)
            deliver_challenge(connection, key)
            connection.send_bytes(msgspec.json.encode(request))
            if not connection.poll(_SIGNING_TIMEOUT_SECONDS):
                raise SqueezrError(f"the AWS credentials did not load within {_SIGNING_TIMEOUT_SECONDS} seconds")
            response = msgspec.json.decode(connection.recv_bytes(), type=_SigningResponse)
    except _CONNECTION_ERRORS:
        raise SqueezrError(
            "the launch that held the AWS credentials has ended; launch the client through Squeezr again"
        ) from None
    if response.error:
        raise SqueezrError(response.error)
    return response.headers


class AwsSigner:
    """Holds the credentials that botocore finds for this process's environment and the `AWS_` names in `variables`."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        """Raise SqueezrError if there are no credentials."""
        apply_aws_variables(variables)
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        self._credentials = _load_credentials()
        self._key = secrets.token_bytes(32)

    def start_server(self) -> SignerAddress:
        """Serve signing requests until this process exits, and return the address for the route."""
        listener = Listener((_HOST, 0), backlog=_BACKLOG)
        threading.Thread(target=self._accept_connections, args=(listener,), daemon=True).start()
        return SignerAddress(int(listener.address[1]), self._key.hex())

    def sign_request(self, request: SigningRequest) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        aws_request = AWSRequest(request.method, request.url, request.headers)
        SigV4Auth(self._get_credentials(request.access_key_id), request.service, request.region).add_auth(aws_request)
        return {name.lower(): value for name, value in aws_request.headers.items()}

    def _get_credentials(self, client_key_id: str) -> Any:
        """Return the current credentials. A static key must be the client's own, so that no other account is billed.

        Two temporary keys cannot be compared, since each process gets its own.
        """
        from botocore.credentials import RefreshableCredentials

        credentials = self._select_credentials(client_key_id)
        try:
            frozen_credentials = credentials.get_frozen_credentials()
        except Exception as error:  # botocore raises its own errors, RuntimeError and those of its providers
            raise SqueezrError(
                f"this launch's AWS credentials have expired or cannot be refreshed ({_describe_error(error)})."
                " Renew them, for example with `aws sso login`"
            ) from None
        is_static = not isinstance(credentials, RefreshableCredentials) and credentials.method != "custom-process"
        is_comparable = is_static or client_key_id.startswith(_LONG_TERM_KEY_PREFIX)
        if is_comparable and frozen_credentials.access_key != client_key_id:
            raise SqueezrError(
                "the client signed with another AWS access key than this launch's. Give both the same credentials,"
                " for example with AWS_PROFILE"
            )
        return frozen_credentials

    def _select_credentials(self, client_key_id: str) -> Any:
        """Return the environment's keys if the client signed with them, and otherwise the launch's credentials.

        Unlike Claude Code, boto3 prefers those keys to AWS_PROFILE.
        """
        from botocore.credentials import EnvProvider, RefreshableCredentials

        if client_key_id == self._environment.get("AWS_ACCESS_KEY_ID") and "AWS_SECRET_ACCESS_KEY" in self._environment:
            return EnvProvider(self._environment).load()
        with self._lock:
            is_static = not isinstance(self._credentials, RefreshableCredentials)
            if is_static and self._credentials.access_key != client_key_id:
                self._credentials = _load_credentials()  # a login may have rewritten the credentials file
            return self._credentials

    def _accept_connections(self, listener: Listener) -> None:
        if sys.platform == "linux":  # `run_child` waits for these signals on the main thread
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD})
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=self._handle_connection, args=(listener.accept(),), daemon=True).start()

    def _handle_connection(self, connection: Any) -> None:
        with connection, suppress(*_CONNECTION_ERRORS):
            deliver_challenge(connection, self._key)
            answer_challenge(connection, self._key)
            request = msgspec.json.decode(connection.recv_bytes(), type=SigningRequest)
            try:
                response = _SigningResponse(self.sign_request(request))
            except SqueezrError as error:
                response = _SigningResponse(error=str(error))
            connection.send_bytes(msgspec.json.encode(response))


def apply_aws_variables(variables: Mapping[str, str]) -> None:
    """Copy the `AWS_` names of `variables` to this process's environment, which is the only one that botocore reads."""
    for name, value in variables.items():
        if name.startswith("AWS_") and value:
            os.environ[name] = value
        elif name.startswith("AWS_"):
            os.environ.pop(name, None)


def find_profile_region(variables: Mapping[str, str]) -> str:
    """Return the region of the AWS profile that `variables` select, or an empty string."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    apply_aws_variables(variables)
    try:
        return str(Session().get_config_variable("region") or "")
    except BotoCoreError:
        return ""


def _load_credentials() -> Any:
    from botocore.session import Session

    try:
        # As in Claude Code's AWS SDK, a named profile has priority over keys in the environment.
        credentials = Session(profile=os.environ.get("AWS_PROFILE")).get_credentials()
    except Exception as error:
        raise SqueezrError(f"the AWS credentials cannot be loaded ({_describe_error(error)})") from None
    if credentials is None:
        raise SqueezrError("no AWS credentials were found to sign its requests with")
    return credentials


def _describe_error(error: Exception) -> str:
    """Return the type and the first line of `error`, without any credential that a provider printed."""
    from squeezr_addons.compression.secrets import mask_credentials

    first_line = mask_credentials(str(error)).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
