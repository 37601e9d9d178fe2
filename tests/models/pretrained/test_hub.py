"""Downloads from the Hugging Face Hub."""

from huggingface_hub import constants

from serupa.models.pretrained import hub
from serupa.progress import ignore_progress

MAX_POLL_TIMEOUT_SECONDS = 2**31 / 1000


def test_a_download_never_uses_a_timeout_that_poll_cannot_take(monkeypatch):
    timeouts = []

    def record_timeouts(*_, **__):
        timeouts.extend([constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT])
        return "config.json"

    monkeypatch.setattr(hub, "hf_hub_download", record_timeouts)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 300)
    hub.download_hub_file("owner/name", "config.json", None, ignore_progress)
    assert timeouts[0] < MAX_POLL_TIMEOUT_SECONDS
    assert timeouts[1] == 300
