"""Makes JSON replies and their ETags, and writes and reads the cursors of lists."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import HTTPException, Query, Request, Response

from tensor_ir.errors import InputError

T = TypeVar("T")

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
Cursor = Annotated[str | None, Query(max_length=200, description="The last page's `next_cursor`.")]


def reply(document: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(
        json.dumps(document, separators=(",", ":")), status, headers, "application/json"
    )


def tagged(request: Request, response: Response) -> Response:
    """Gives the response with an ETag of its body, or a 304 if the client has that body already."""
    tag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
    headers = {
        "ETag": tag,
        "Cache-Control": "private, no-cache",
        "X-Content-Type-Options": "nosniff",
    }
    known = [
        one.strip().removeprefix("W/")
        for one in request.headers.get("if-none-match", "").split(",")
    ]
    if tag in known or "*" in known:
        return Response(status_code=304, headers=headers)
    response.headers.update(headers)
    return response


def found(value: T | None, what: str, by: str = "id") -> T:
    """Gives the value, or raises a 404 that names `what` if it is None."""
    if value is None:
        raise HTTPException(404, f"there is no {what} with this {by}")
    return value


def checked_id(text: str, what: str) -> str:
    """Raises a 404 unless the text has the form of an id, so no other reaches the database."""
    return found(text if re.fullmatch("[0-9a-f]{12,32}", text) else None, what)


def page(
    request: Request,
    rows: Sequence[T],
    limit: int,
    place: Callable[[T], object],
    item: Callable[[T], Any],
) -> Response:
    """Gives one page of a list, with the cursor of the next.

    `rows` has one more than `limit` if there is another page. `item` gives a row's JSON, and
    `place` gives its sort key, which is what a cursor holds.
    """
    cursor = None
    if len(rows) > limit:
        last_place = json.dumps(place(rows[limit - 1]))
        cursor = base64.urlsafe_b64encode(last_place.encode()).decode().rstrip("=")
    return tagged(
        request, reply({"items": [item(row) for row in rows[:limit]], "next_cursor": cursor})
    )


def after_number(cursor: str | None) -> int:
    """Reads the cursor of a list that is ordered by a rising id. No cursor gives 0."""
    match _place(cursor):
        case None if cursor is None:
            return 0
        case int(number) if 0 <= number < 2**31:
            return int(number)
    raise _bad_cursor()


def before_moment(cursor: str | None) -> tuple[float, str] | None:
    """Reads the cursor of a list that is ordered by time and id. No cursor gives None."""
    match _place(cursor):
        case None if cursor is None:
            return None
        case [float(moment), str(key)] if math.isfinite(moment) and re.fullmatch(
            "[0-9a-f]{32}", key
        ):
            return moment, key
    raise _bad_cursor()


def _place(cursor: str | None) -> Any:
    try:
        return None if cursor is None else json.loads(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise _bad_cursor() from None


def _bad_cursor() -> InputError:
    return InputError("cursor must be a next_cursor that this list gave")
