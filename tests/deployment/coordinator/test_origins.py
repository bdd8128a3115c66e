from contextlib import closing
from http.client import HTTPSConnection

import pytest
from deployment.rig import CHECK_IN, Rig

import hushfed
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import parse_address

APP = "https://app.example.org"


def test_only_the_named_pages_are_answered(tmp_path):
    rig = Rig(tmp_path, CHECK_IN | {"deployment.origins": [APP], "training.rounds": 1}).enrol()
    served = rig.serve()

    def asked(method, origin, path=wire.ROUTE):
        port = parse_address(rig.address).port
        with closing(HTTPSConnection("127.0.0.1", port, context=rig.tls)) as connection:
            connection.request(method, path, headers={"Origin": origin})
            response = connection.getresponse()
            is_frame = response.read().startswith(b"HUSH")
            return response.status, response.getheader("Access-Control-Allow-Origin"), is_frame

    assert asked("OPTIONS", APP) == (204, APP, False)
    assert asked("POST", APP) == (403, APP, True)  # It has no credential.
    assert asked("GET", APP, "/status")[1] is None
    for other in ("https://app.example.org.example.net", "http://app.example.org", "null", ""):
        assert asked("OPTIONS", other) == asked("POST", other) == (403, None, False)
    rig.take_turns(served)


@pytest.mark.parametrize("origin", ["*", "null", "app.example.org", f"{APP}/"])
def test_an_origin_that_no_browser_sends_is_refused(tmp_path, origin):
    with pytest.raises(hushfed.SpecError, match=r"deployment\.origins"):
        Rig(tmp_path, {"deployment.origins": [origin]})
