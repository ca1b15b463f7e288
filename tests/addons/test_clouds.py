"""Bedrock, Mantle, Vertex AI and Foundry: upstreams, the plain port, signing and errors."""

import json
import os
import sys

import pytest

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.addons.clouds import detect_cloud, resolve_cloud_url
from squeezr_addons.addons.context import NoUpstreamError
from squeezr_addons.clients import claude_code
from squeezr_addons.clients.base import Invocation
from squeezr_addons.clients.clouds import CLOUDS, CloudLaunchError, list_sdk_clouds, resolve_endpoint
from squeezr_addons.config.schema import UpstreamSettings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols.clouds import VERTEX_API, EventStreamReader
from squeezr_addons.service.aws_signer import AwsSigner, SigningRequest
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import CloudEndpoint, Route, SignerAddress
from tests.addons.test_other_apis import build_reread_conversation
from tests.addons.test_retry import build_long_request
from tests.support.clouds import AWS_VARIABLES, EVENT_STREAM, NO_METADATA_VARIABLES, MockCloud, encode_frame
from tests.support.compaction import get_indexes
from tests.support.model import Model, get_result_texts, make_error_response, make_text_block
from tests.support.proxy import Proxy, wait_until
from tests.support.upstream import Upstream

BEDROCK_PATH = "/model/eu.anthropic.claude-sonnet-4-5-20250929-v1%3A0/invoke-with-response-stream"
VERTEX_PATH = "/projects/p/locations/us-east5/publishers/anthropic/models/claude-opus-5-5:streamRawPredict"
BODY = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


def build_signature_headers(access_key_id="AKIDDUMMY", region="eu-west-1"):
    scope = f"{access_key_id}/20270101/{region}/bedrock/aws4_request"
    return {"authorization": f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=00"}


@pytest.fixture(scope="module")
def cloud_proxy(tmp_path_factory):
    with Upstream(None) as upstream:
        variables = {f"SQUEEZR_{cloud.key.upper()}_UPSTREAM": upstream.url for cloud in CLOUDS}
        # The proxy's own AWS credentials must never be used.
        variables |= AWS_VARIABLES | NO_METADATA_VARIABLES
        with Proxy(tmp_path_factory.mktemp("clouds") / "home", **variables) as proxy:
            proxy.upstream = upstream
            yield proxy


@pytest.fixture
def aws_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), **NO_METADATA_VARIABLES})


def install_cloud(proxy, cloud, token="", script=lambda _: [make_text_block("Done.")]):
    model = Model(script, thinking=False)
    mock_cloud = MockCloud(cloud, model.handle_request, token)
    proxy.upstream.handle_request = mock_cloud.handle_request
    proxy.upstream.requests.clear()
    return model, mock_cloud


def add_bedrock_route(proxy, signer):
    route = Store(proxy.home).routes.add_route(Route(clouds={"bedrock": CloudEndpoint()}, signer=signer))
    return route.id, f"/r/{route.id}-bedrock"


@pytest.mark.parametrize(
    ("cloud", "path", "token", "fields"),
    [
        ("bedrock", BEDROCK_PATH, "ABSKdummy", BODY),
        ("mantle", "/anthropic/v1/messages", "ABSKdummy", {"model": "anthropic.claude-opus-5-5"}),
        ("vertex", f"/v1{VERTEX_PATH}", "ya29.dummy", BODY | {"stream": True}),
        ("vertex", VERTEX_PATH, "ya29.dummy", BODY),
        ("foundry", "/anthropic/v1/messages", "0123abcd", {"model": "my-deployment"}),
    ],
)
def test_plain_port_compresses_and_forwards_token(cloud_proxy, cloud, path, token, fields):
    model, mock_cloud = install_cloud(cloud_proxy, cloud, token)
    for messages in build_reread_conversation():
        headers = {"authorization": f"Bearer {token}"}
        response = cloud_proxy.http.post(path, json=fields | {"messages": messages}, headers=headers)
        assert response.status_code == 200, response.text
    assert "[squeezr: " in get_result_texts(model.requests[-1])[1]
    if cloud == "bedrock":
        assert response.headers["content-type"] == EVENT_STREAM
        assert response.content == mock_cloud.response_bodies[-1]


def test_retry_without_compaction_is_signed_again(cloud_proxy, aws_environment):
    def reject_compaction(request):
        return make_error_response(400, "invalid history") if get_indexes(request) else [make_text_block("Done.")]

    model, mock_cloud = install_cloud(cloud_proxy, "bedrock", script=reject_compaction)
    route_id, prefix = add_bedrock_route(cloud_proxy, AwsSigner(AWS_VARIABLES).start_server())
    body = build_long_request(anthropic_version="bedrock-2023-05-31")
    del body["model"]
    response = cloud_proxy.http.post(prefix + BEDROCK_PATH, json=body, headers=build_signature_headers())
    assert response.content == mock_cloud.response_bodies[-1]
    assert [bool(get_indexes(request)) for request in model.requests] == [True, False]
    assert not mock_cloud.errors
    statistics = UsageStatistics(Store(cloud_proxy.home))
    assert wait_until(lambda: statistics.get_route_summary(route_id).totals.output) == 20


def test_request_that_cannot_be_signed_is_rejected_with_cause(cloud_proxy, aws_environment):
    install_cloud(cloud_proxy, "bedrock")
    signer = AwsSigner(AWS_VARIABLES).start_server()
    _, prefix = add_bedrock_route(cloud_proxy, signer)
    _, stale_prefix = add_bedrock_route(cloud_proxy, SignerAddress(signer.port, "00"))

    def assert_rejected(path, headers, expected_status, expected_cause):
        response = cloud_proxy.http.post(path, json=BODY, headers=headers)
        assert response.status_code == expected_status
        assert expected_cause in response.json()["message"]
        assert response.headers["x-amzn-errortype"].endswith("Exception")

    headers = build_signature_headers()
    assert_rejected(BEDROCK_PATH, headers, 403, "only its own launch")
    assert_rejected(stale_prefix + BEDROCK_PATH, headers, 403, "has ended")
    assert_rejected(prefix + BEDROCK_PATH, build_signature_headers("AKIDOTHER"), 403, "another AWS access key")
    assert_rejected(prefix + BEDROCK_PATH, build_signature_headers(region="eu.west"), 403, "valid region")
    assert_rejected(f"{prefix}/model-customization-jobs", headers, 404, "/model-customization-jobs is not supported")
    assert_rejected(f"{prefix}/inference-profiles", headers, 403, "only model calls and lists, not this POST")
    expired_signer = AwsSigner(AWS_VARIABLES | {"AWS_CREDENTIAL_EXPIRATION": "2020-01-01T00:00:00Z"})
    _, expired_prefix = add_bedrock_route(cloud_proxy, expired_signer.start_server())
    assert_rejected(expired_prefix + BEDROCK_PATH, headers, 403, "have expired")
    assert not cloud_proxy.upstream.requests


def create_signer_with_temporary_profile(directory, variables):
    credentials = {"Version": 1, "AccessKeyId": "ASIAPROFILE", "SecretAccessKey": "dummy", "SessionToken": "dummy"}
    (directory / "credentials.json").write_text(json.dumps(credentials | {"Expiration": "2999-01-01T00:00:00Z"}))
    (directory / "config").write_text(f"[profile work]\ncredential_process = /bin/cat {directory}/credentials.json\n")
    return AwsSigner({"AWS_CONFIG_FILE": str(directory / "config"), "AWS_PROFILE": "work", **variables})


def get_signing_key_id(signer, client_key_id):
    request = SigningRequest("GET", "http://127.0.0.1/foundation-models", {}, "bedrock", "eu-west-1", client_key_id)
    return signer.sign_request(request)["authorization"].partition("Credential=")[2].partition("/")[0]


def test_signer_uses_environment_key_or_profile_as_client_did(aws_environment, tmp_path):
    signer = create_signer_with_temporary_profile(tmp_path, AWS_VARIABLES)
    assert get_signing_key_id(signer, "AKIDDUMMY") == "AKIDDUMMY"
    assert get_signing_key_id(signer, "ASIACLIENT") == "ASIAPROFILE"


def test_long_term_key_is_not_replaced_by_temporary_key(aws_environment, tmp_path):
    with pytest.raises(SqueezrError, match="another AWS access key"):
        get_signing_key_id(create_signer_with_temporary_profile(tmp_path, {}), "AKIAOTHER")


def test_request_for_local_model_is_not_sent_to_foundry(home):
    def build_response(request):
        return Model(lambda _: [make_text_block("Done.")], thinking=False).handle_request(request)

    with Upstream(build_response) as foundry, Upstream(build_response) as local:
        home.mkdir(exist_ok=True)
        (home / "squeezr.toml").write_text(f'[local]\nupstream_url = "{local.url}"\ndummy_keys = ["ollama"]\n')
        with Proxy(home, SQUEEZR_FOUNDRY_UPSTREAM=foundry.url) as proxy:
            proxy.http.post("/v1/messages", json=BODY | {"model": "local"}, headers={"x-api-key": "ollama"})
        assert (len(local.requests), len(foundry.requests)) == (1, 0)


def test_route_base_url_applies_without_provider_suffix(cloud_proxy):
    install_cloud(cloud_proxy, "bedrock", "ABSKdummy")
    endpoint = CloudEndpoint(f"{cloud_proxy.upstream.url}/gateway")
    route = Store(cloud_proxy.home).routes.add_route(Route(clouds={"bedrock": endpoint}))
    cloud_proxy.http.post(f"/r/{route.id}{BEDROCK_PATH}", json=BODY, headers={"authorization": "Bearer ABSKdummy"})
    assert [request.path for request in cloud_proxy.upstream.requests] == [f"/gateway{BEDROCK_PATH}"]


def test_signer_reloads_rewritten_credentials_file(cloud_proxy, aws_environment, tmp_path):
    _, mock_cloud = install_cloud(cloud_proxy, "bedrock")
    path = tmp_path / "credentials"
    path.write_text("[work]\naws_access_key_id = AKIDOLD\naws_secret_access_key = old\n")
    signer = AwsSigner({"AWS_SHARED_CREDENTIALS_FILE": str(path), "AWS_PROFILE": "work"})
    _, prefix = add_bedrock_route(cloud_proxy, signer.start_server())
    path.write_text("[work]\naws_access_key_id = AKIDDUMMY\naws_secret_access_key = dummy-secret\n")
    response = cloud_proxy.http.post(prefix + BEDROCK_PATH, json=BODY, headers=build_signature_headers())
    assert response.content == mock_cloud.response_bodies[-1]


@pytest.mark.parametrize(
    ("cloud", "location", "path", "headers", "expected_base_url"),
    [
        ("bedrock", "us-west-2", BEDROCK_PATH, {}, "bedrock-runtime.us-west-2.amazonaws.com"),
        ("bedrock", "us-west-2", BEDROCK_PATH, build_signature_headers(), "bedrock-runtime.eu-west-1.amazonaws.com"),
        ("bedrock", "us-west-2", "/inference-profiles?type=SYSTEM_DEFINED", {}, "bedrock.us-west-2.amazonaws.com"),
        ("mantle", "us-west-2", "/v1/messages?beta=true", {}, "bedrock-mantle.us-west-2.api.aws/anthropic"),
        ("vertex", "", VERTEX_PATH, {}, "us-east5-aiplatform.googleapis.com/v1"),
        ("vertex", "", VERTEX_PATH.replace("us-east5", "global"), {}, "aiplatform.googleapis.com/v1"),
        ("vertex", "", VERTEX_PATH.replace("us-east5", "eu"), {}, "aiplatform.eu.rep.googleapis.com/v1"),
        (
            "vertex",
            "",
            VERTEX_PATH.replace("us-east5", "europe-west1"),
            {},
            "europe-west1-aiplatform.googleapis.com/v1",
        ),
        (
            "vertex",
            "",
            VERTEX_PATH.replace("us-east5", "northamerica-northeast1"),
            {},
            "northamerica-northeast1-aiplatform.googleapis.com/v1",
        ),
        ("foundry", "mine", "/v1/messages", {}, "mine.services.ai.azure.com/anthropic"),
    ],
)
def test_default_upstream_is_that_of_client(cloud, location, path, headers, expected_base_url):
    destination = resolve_cloud_url(cloud, CloudEndpoint(location=location), path, headers, UpstreamSettings())
    assert destination == (f"https://{expected_base_url}", path)


@pytest.mark.parametrize(
    ("path", "token", "expected_cause"),
    [
        (BEDROCK_PATH, "ABSKdummy", "AWS region of this request is unknown.*SQUEEZR_BEDROCK_UPSTREAM"),
        ("/v1/messages", "ABSKdummy", "AWS region of this request is unknown.*SQUEEZR_MANTLE_UPSTREAM"),
        ("/anthropic/v1/messages", "0123abcd", "Foundry resource of this request is unknown"),
        (VERTEX_PATH, "gateway-token", "not one of Google's"),
        (VERTEX_PATH.replace("us-east5", "us.east5"), "ya29.dummy", "expected a path"),
    ],
)
def test_plain_port_without_upstream_names_cause(path, token, expected_cause):
    headers = {"authorization": f"Bearer {token}"}
    cloud = detect_cloud(path, headers, UpstreamSettings())
    with pytest.raises(NoUpstreamError, match=expected_cause):
        resolve_cloud_url(cloud, None, path, headers, UpstreamSettings())


def test_anthropic_key_is_not_routed_to_configured_foundry():
    upstreams = UpstreamSettings(foundry="https://mine.services.ai.azure.com/anthropic")
    assert detect_cloud("/v1/messages", {"x-api-key": "sk-ant-api03-dummy"}, upstreams) == ""
    assert detect_cloud("/v1/messages", {"x-api-key": "0123abcd"}, upstreams) == "foundry"


@pytest.mark.parametrize(
    ("version", "token", "is_attested"),
    [
        ("vertex-2023-10-16", "00000", False),
        ("vertex-2023-10-16", "3fa91", True),
        ("bedrock-2023-05-31", "00000", True),
    ],
)
def test_only_vertex_placeholder_is_not_attestation(version, token, is_attested):
    body = BODY | {"anthropic_version": version, "system": f"x-anthropic-billing-header: cc_version=2; cch={token};"}
    assert VERTEX_API.parse_request(json.dumps(body).encode()).has_attestation == is_attested


def test_base_url_in_dotenv_file_is_not_overridden(tmp_path):
    invocation = Invocation(["app"], {"CLAUDE_CODE_USE_VERTEX": "1"}, tmp_path)
    assert [cloud.key for cloud in list_sdk_clouds(invocation)] == ["vertex"]
    (tmp_path / ".env").write_text("ANTHROPIC_VERTEX_BASE_URL=https://gateway.test/v1\n")
    assert list_sdk_clouds(invocation) == []


def test_exception_frame_becomes_error_event():
    frame = encode_frame(b'{"message": "Too many"}', {":message-type": "exception", ":exception-type": "throttling"})
    assert EventStreamReader().feed_chunk(frame) == [{"type": "error", "error": {"message": "Too many"}}]


@pytest.mark.parametrize(
    ("variables", "expected_cause"),
    [
        ({"AWS_BEARER_TOKEN_BEDROCK": "ABSKdummy"}, "set AWS_REGION"),
        ({"AWS_REGION": "https://example.test"}, "expected the name of a region"),
        ({"AWS_REGION": "us-east-1", "AWS_USE_FIPS_ENDPOINT": "true"}, "AWS_USE_FIPS_ENDPOINT"),
    ],
)
def test_unknown_endpoint_is_not_redirected(home, variables, expected_cause):
    with pytest.raises(CloudLaunchError, match=expected_cause):
        resolve_endpoint(CLOUDS[0], variables, Store(home).routes, 8080, lambda: "")


def test_nested_launch_inherits_endpoint(home):
    routes = Store(home).routes
    route = routes.add_route(Route(clouds={"foundry": CloudEndpoint(location="mine")}))
    variables = {"ANTHROPIC_FOUNDRY_BASE_URL": f"http://127.0.0.1:8080/r/{route.id}-foundry"}
    assert resolve_endpoint(CLOUDS[3], variables, routes, 8080, lambda: "") == CloudEndpoint(location="mine")


@pytest.mark.parametrize(("cloud", "variable"), [(CLOUDS[0], "AWS_REGION"), (CLOUDS[3], "ANTHROPIC_FOUNDRY_RESOURCE")])
def test_nested_launch_uses_its_own_region_or_resource(home, cloud, variable):
    routes = Store(home).routes
    route = routes.add_route(Route(clouds={cloud.key: CloudEndpoint(location="outer")}))
    variables = {cloud.base_url_variable: f"http://127.0.0.1:8080/r/{route.id}-{cloud.key}", variable: "inner"}
    assert resolve_endpoint(cloud, variables, routes, 8080, lambda: "") == CloudEndpoint(location="inner")


@pytest.mark.parametrize(
    ("file_name", "settings", "expected_cause"),
    [
        (".claude/settings.json", {"env": {"AWS_CONFIG_FILE": "config"}}, "AWS_CONFIG_FILE, and the project is not"),
        ("user/settings.json", {"awsCredentialExport": "print-credentials"}, "awsCredentialExport"),
        ("managed/managed-settings.json", {"env": {"ANTHROPIC_BEDROCK_BASE_URL": "https://a.test"}}, "managed"),
        ("managed/managed-settings.json", {"allowedProviders": ["bedrock"]}, "allowedProviders"),
    ],
)
def test_settings_that_prevent_redirect_are_named(tmp_path, monkeypatch, file_name, settings, expected_cause):
    monkeypatch.setattr(claude_code, "_MANAGED_DIRECTORY", tmp_path / "managed")
    (tmp_path / file_name).parent.mkdir()
    (tmp_path / file_name).write_text(json.dumps(settings))
    environment = {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CONFIG_DIR": str(tmp_path / "user")}
    with pytest.raises(CloudLaunchError, match=expected_cause):
        claude_code.CLIENT.find_cloud_variables(Invocation(["claude"], environment, tmp_path))


def test_launch_without_aws_credentials_connects_directly(home):
    proxy = Proxy(home, CLAUDE_CODE_USE_BEDROCK="1", AWS_REGION="eu-west-1", **NO_METADATA_VARIABLES)
    program = "import os; print(os.environ.get('ANTHROPIC_BEDROCK_BASE_URL'))"
    result = proxy.run_cli("run", "--", sys.executable, "-c", program)
    assert result.stdout == "None\n"
    assert "connects directly, without Squeezr: no AWS credentials were found" in result.stderr
