import ssl

import pytest

from megasamplers import SamplerConfigError
from megasamplers.remote.patience import patiently


def failing_once(error):
    errors = [error]

    def request():
        if errors:
            raise errors.pop()
        return "bytes"

    return request


def test_a_connection_that_breaks_under_tls_is_made_again_but_a_bad_certificate_is_an_error():
    assert patiently("https://host/a", failing_once(ssl.SSLError("UNEXPECTED_EOF_WHILE_READING")), str) == "bytes"
    with pytest.raises(SamplerConfigError, match="CERTIFICATE_VERIFY_FAILED"):
        patiently("https://host/a", failing_once(ssl.SSLError("CERTIFICATE_VERIFY_FAILED")), str)
