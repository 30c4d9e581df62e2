from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import trustme
import yaml

from dandyroll_harness.commands import invoke
from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.tools import tool
from tests.deploy.image import DEPLOY
from tests.deploy.manifests import CHART, LEAST, helm, pod, render

pytestmark = pytest.mark.slow

TENANT = '--set-json=tenants={"acme": {"watermark": "off"}}'
OWN_ENGINE = '--set-json=settings.backends=[{"url": "http://engine:8000", "watermark": "plugin"}]'
BUNDLE = "--set=bundle.enabled=true,settings.archive=s3://audit/ledger"
MANAGER = "--set=secrets.providerClass.gateway=all-keys,secrets.providerClass.vllm=marks,gateway.serviceAccount=default"
VARIANTS = {
    "defaults": [],
    "own-engines": [OWN_ENGINE, "--set=vllm.replicas=0,gateway.autoscaling.enabled=false,networkPolicy.enabled=false"],
    "everything": [
        BUNDLE,
        MANAGER,
        "--set=vllm.replicas=3,gateway.volume.storageClass=fast,gateway.serviceType=LoadBalancer",
        "--set=vllm.args={--max-model-len,8192},gateway.nodeSelector.pool=cpu,secrets.pull[0].name=registry",
        "--set=gateway.env[0].name=OTEL_SERVICE_NAME,gateway.env[0].value=edge",
        "--set=networkPolicy.clients[0].podSelector.matchLabels.app=ingress",
        "--set=networkPolicy.engineScrapers[0].podSelector.matchLabels.app=prometheus",
    ],
}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    """A real API server with no nodes: it validates and admits, and runs nothing."""
    folder, authority = tmp_path_factory.mktemp("kubernetes"), trustme.CA()
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(key := folder / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "certificate.pem")
    (folder / "tokens.csv").write_text(f"{folder.name},admin,1,system:masters\n")
    etcd = f"""
        --data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}
    """
    server = f"""
        --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --tls-cert-file={folder}/certificate.pem --tls-private-key-file={key} --token-auth-file={folder}/tokens.csv
        --service-account-issuer=test --service-account-key-file={key} --service-account-signing-key-file={key}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 --watch-cache=false
    """
    options = {"headers": {"Authorization": f"Bearer {folder.name}"}, "verify": False, "timeout": 60}
    with (
        running([tool("etcd"), *etcd.split()], folder / "etcd.log"),
        running([tool("kube-apiserver"), *server.split()], log := folder / "server.log") as process,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", **options) as client,
    ):

        def ready():
            assert process.poll() is None, log.read_text()[-3000:]
            with suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        wait_until(ready, 300, interval=0.3)
        yield client


def create(kubernetes, namespace, item):
    group = "api/v1" if item["apiVersion"] == "v1" else f"apis/{item['apiVersion']}"
    plural = item["kind"].lower().replace("policy", "policie") + "s"
    return kubernetes.post(f"/{group}/namespaces/{namespace}/{plural}?fieldValidation=Strict", json=item)


def new_namespace(kubernetes, name, **labels):
    kubernetes.post("/api/v1/namespaces", json={"metadata": {"name": name, "labels": labels}}).raise_for_status()
    create(kubernetes, name, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})


def first_pod(stateful_set):
    """As the controller would make it. The API server checks a StatefulSet's volume mounts only in its pods."""
    spec = stateful_set["spec"]
    claims = [claim["metadata"]["name"] for claim in spec["volumeClaimTemplates"]]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    pod_spec = spec["template"]["spec"] | {"volumes": spec["template"]["spec"]["volumes"] + volumes}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": stateful_set["metadata"], "spec": pod_spec}


def test_helm_finds_no_fault():
    helm("lint", "--strict", CHART, LEAST, TENANT, "--kube-version=1.34.0")


@pytest.mark.parametrize("variant", VARIANTS)
def test_kubernetes_accepts_every_object(kubernetes, variant):
    new_namespace(kubernetes, variant)
    objects = list(render(TENANT, *VARIANTS[variant]).values())
    for item in objects + [first_pod(item) for item in objects if item["kind"] == "StatefulSet"]:
        reply = create(kubernetes, variant, item)
        assert reply.status_code == 201, reply.text
        assert "warning" not in reply.headers


def test_the_gateway_meets_the_restricted_pod_security_standard(kubernetes):
    new_namespace(kubernetes, "restricted", **{"pod-security.kubernetes.io/enforce": "restricted"})
    objects = render(TENANT)
    gateway, vllm = (first_pod(objects["StatefulSet", f"r-{name}"]) for name in ("gateway", "vllm"))
    assert create(kubernetes, "restricted", gateway).status_code == 201
    job = render(TENANT, BUNDLE, MANAGER)["CronJob", "r-bundle"]["spec"]["jobTemplate"]["spec"]["template"]
    bundle = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bundle"}, "spec": job["spec"]}
    assert create(kubernetes, "restricted", bundle).status_code == 201
    assert "PodSecurity" in create(kubernetes, "restricted", vllm).text  # vLLM's image runs as root


def selects(selector, template):
    return selector["matchLabels"].items() <= template["metadata"]["labels"].items()


def test_only_the_gateway_reaches_an_engine():
    objects = render(TENANT)
    gateway, vllm = pod(objects, "gateway"), pod(objects, "vllm")
    policy = objects["NetworkPolicy", "r-engines"]["spec"]
    assert selects(policy["podSelector"], vllm) and not selects(policy["podSelector"], gateway)
    ((peer,),) = [rule["from"] for rule in policy["ingress"]]
    assert list(peer) == ["podSelector"]
    assert selects(peer["podSelector"], gateway) and not selects(peer["podSelector"], vllm)


def test_an_engine_mounts_the_watermark_keys_and_no_other_secret():
    objects = render(TENANT, "--set=secrets.keys=signing,secrets.redis=password")
    gateway, vllm = (yaml.safe_dump(pod(objects, name)) for name in ("gateway", "vllm"))
    secrets = ["name: signing", "name: password", "name: dandyroll-watermark-keys"]
    assert [secret in gateway.lower() for secret in secrets] == [True, True, True]
    assert [secret in vllm.lower() for secret in secrets] == [False, False, True]


def test_keys_from_a_secret_manager_replace_the_secrets():
    objects = render(TENANT, MANAGER)
    for name, wanted in (("gateway", "all-keys"), ("vllm", "marks")):
        (keys,) = (volume for volume in pod(objects, name)["spec"]["volumes"] if volume["name"] == "keys")
        assert keys.keys() == {"name", "csi"} and keys["csi"]["volumeAttributes"] == {"secretProviderClass": wanted}


def test_numbers_and_mappings_in_a_values_file_arrive_as_they_were_written(tmp_path):
    tenant = {"watermark": "off", "limits": {"tokens_per_minute": 20_000_000}}
    arguments = ["--max-model-len", 1048576, "--gpu-memory-utilization", 0.9, "--compilation-config", {"level": 3}]
    keys = {"acme-1": {"compromised": "2027-01-01T00:00:00Z"}}
    (tmp_path / "values.yaml").write_text(
        yaml.safe_dump({"vllm": {"args": arguments}, "tenants": {"acme": tenant}, "keys": keys})
    )
    objects = render("--values", tmp_path / "values.yaml")
    assert pod(objects, "vllm")["spec"]["containers"][0]["args"][-5::2] == ["1048576", "0.9", '{"level":3}']
    assert yaml.safe_load(objects["ConfigMap", "r-tenants"]["data"]["acme.yaml"]) == tenant
    assert yaml.safe_load(objects["ConfigMap", "r-settings"]["data"]["keys.yaml"]) == keys


def test_the_bundles_job_writes_last_months_and_gets_no_traffic(tmp_path, redis_url):
    objects = render(TENANT, BUNDLE)
    job = objects["CronJob", "r-bundle"]["spec"]["jobTemplate"]["spec"]["template"]
    assert not selects({"matchLabels": objects["Service", "r-gateway"]["spec"]["selector"]}, job)
    assert not selects(objects["NetworkPolicy", "r-engines"]["spec"]["ingress"][0]["from"][0]["podSelector"], job)

    invoke("init", tmp_path, "--plugin")
    with (tmp_path / "dandyroll.yaml").open("a") as settings:
        settings.write(f"redis: {redis_url}\narchive: old\n")
    invoke("ledger", "maintain", "--config", tmp_path)  # as a gateway does, which gives the archive its id
    invoke(*job["spec"]["containers"][0]["args"], "--config", tmp_path)
    (bundle,) = tmp_path.glob("old/_bundles/*")
    assert bundle.name == f"{datetime.now(UTC).replace(day=1) - timedelta(days=1):%Y-%m}.zip"
    invoke("verify", bundle, "--public-key", tmp_path / "keys/signing.pub")


@pytest.mark.parametrize("flags", [[], ["--set-json=networkPolicy.scrapers=[]"]])
def test_the_metrics_port_is_never_open_to_all(flags):
    objects = render(TENANT, *flags)
    policy = objects["NetworkPolicy", "r-gateway"]["spec"]
    assert selects(policy["podSelector"], pod(objects, "gateway"))
    assert [rule["ports"] for rule in policy["ingress"] if not rule["from"]] == [[{"port": 8080}]]
    assert [port["targetPort"] for port in objects["Service", "r-gateway"]["spec"]["ports"]] == ["http"]


def test_each_engine_is_a_backend_under_its_pods_name():
    objects = render(TENANT, OWN_ENGINE, "--set=vllm.replicas=2")
    service = objects["StatefulSet", "r-vllm"]["spec"]["serviceName"]
    assert objects["Service", service]["spec"]["clusterIP"] == "None"
    settings = yaml.safe_load(objects["ConfigMap", "r-settings"]["data"]["dandyroll.yaml"])
    hosts = [httpx.URL(backend["url"]).host for backend in settings["backends"]]
    assert hosts == ["engine", f"r-vllm-0.{service}", f"r-vllm-1.{service}"]


def test_the_grace_period_follows_the_drain():
    objects = render(TENANT, "--set=drainSeconds=900,settings.timeouts.idle=20m")
    settings = yaml.safe_load(objects["ConfigMap", "r-settings"]["data"]["dandyroll.yaml"])
    assert settings["timeouts"] == {"drain": "900s", "idle": "20m"}
    gateway, vllm = (pod(objects, name)["spec"] for name in ("gateway", "vllm"))
    pause = gateway["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert gateway["terminationGracePeriodSeconds"] > pause + 930
    assert vllm["terminationGracePeriodSeconds"] > 900 and "900" in vllm["containers"][0]["args"]


def test_pods_restart_only_for_what_cannot_be_reloaded():
    before = pod(render(TENANT), "gateway")
    assert pod(render(TENANT, "--set=tenants.acme.retention=1d,vllm.replicas=4"), "gateway") == before
    assert pod(render(TENANT, "--set=settings.spool.size=2GB"), "gateway") != before


def test_the_operators_objects_carry_the_alerts():
    alerts = DEPLOY / "monitoring/alerts.yaml"
    objects = render(TENANT, "--set=monitoring.podMonitor=true", f"--set-file=monitoring.rules={alerts}")
    assert objects["PrometheusRule", "r-gateway"]["spec"] == yaml.safe_load(alerts.read_text())
    monitor, gateway = objects["PodMonitor", "r-gateway"]["spec"], pod(objects, "gateway")
    assert selects(monitor["selector"], gateway)
    assert gateway["metadata"]["labels"][monitor["jobLabel"]] == "dandyroll"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "set tenants"),
        ([TENANT, "--set=gateway.image="], "set gateway.image"),
        ([TENANT, "--set=vllm.model="], "set vllm.model"),
        ([TENANT, "--set=vllm.replicas=0"], "set vllm.replicas or settings.backends"),
        ([TENANT, "--set=bundle.enabled=true"], "needs settings.archive"),
        ([TENANT, "--set=secrets.providerClass.gateway=keys"], "set secrets.providerClass.vllm"),
        ([TENANT, "--set=settings.state=/tmp"], "settings.state is set by the chart"),
        ([TENANT, "--set=settings.timeouts.drain=1h"], "set drainSeconds"),
    ],
)
def test_a_missing_or_clashing_value_is_named(flags, message):
    with pytest.raises(AssertionError, match=message):
        render(*flags)
