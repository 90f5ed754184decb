"""A failed response or an `error` event as an `APIError` that says whether asking again can help."""

import contextlib
import math
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from ..errors import APIError
from .json import decode

_SPEND_CAP = "enforced_spend_limit_reached"
# A stream's status is 200 whatever went wrong, so its errors go by type. Bedrock uses AWS's names.
_LASTING = {
    "invalid_request_error",
    "authentication_error",
    "billing_error",
    "permission_error",
    "not_found_error",
    "request_too_large",
    "validationException",
    "accessDeniedException",
}
_REMEDIES = {
    401: "Check the API key.",
    402: "Check the account's billing details.",
    403: "Check what the API key is allowed to use.",
    404: "Check the model name, and that base_url does not end in /v1.",
    413: "Send a smaller prompt or history.",
}


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> APIError:
    try:
        payload = decode(body)
    except (ValueError, RecursionError):
        payload = {"message": body[:300].decode(errors="replace")}
    error = from_event(payload, status)
    error.request_id = headers.get("request-id") or error.request_id
    error.retry_after = _retry_after(headers)
    advice = headers.get("x-should-retry")
    retryable = advice == "true" or (advice != "false" and (status in (408, 409, 429) or status >= 500))
    error.retryable = retryable and error.code != _SPEND_CAP
    return error


def from_event(payload: Any, status: int = 200) -> APIError:
    outer = payload if isinstance(payload, dict) else {"message": payload}
    inner = outer["error"] if isinstance(outer.get("error"), dict) else outer
    details = inner.get("details")
    code = details.get("error_code") if isinstance(details, dict) else None
    kind = str(inner.get("type") or "api_error")
    text = str(inner.get("message") or inner.get("error") or "no message")[:2000]
    remedy = _REMEDIES.get(status, "")
    if code == _SPEND_CAP:
        remedy = "Raise the spend limit, then resume the run."
    elif 300 <= status < 400:
        remedy = "Redirects are not followed: set base_url to the final address."
    opening = "The reply broke off with" if status == 200 else f"The API answered {status}"
    return APIError(
        f"{opening} {kind}: {text} {remedy}".strip(),
        status=status,
        type=kind,
        request_id=outer.get("request_id"),
        code=code,
        retryable=kind not in _LASTING and code != _SPEND_CAP,
    )


def broken(cause: str, type: str = "connection_error") -> APIError:
    return APIError(f"{cause}. Check base_url and the network.", type=type, retryable=True)


def unconnected(text: str, cause: BaseException | None, proxy_status: int = 0) -> APIError:
    """A connection failed. Asking again mends neither a certificate nor a proxy's refusal."""
    for _ in range(10):
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "If a private authority signed the certificate, name its PEM file in SSL_CERT_FILE."
            return APIError(f"{text}. {remedy}", type="connection_error")
        cause = cause and (cause.__cause__ or cause.__context__)
    if proxy_status in (401, 403, 407):
        remedy = f"The proxy answered {proxy_status}: check its rules and the credentials in HTTPS_PROXY."
        return APIError(f"{text}. {remedy}", type="connection_error")
    return broken(text)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
