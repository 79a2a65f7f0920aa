"""The result of one check."""

from typing import Literal

from pydantic import BaseModel, Field

from llamadeploy.errors import Failure
from llamadeploy.image.advisories import Advisory


class Check(BaseModel):
    name: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    cause: str | None = None
    fix: str | None = None
    advisories: tuple[Advisory, ...] = Field(default=(), exclude=True)


def passed(name: str, detail: str) -> Check:
    return Check(name=name, status="ok", detail=detail)


def skipped(name: str, why: str) -> Check:
    return Check(name=name, status="skip", detail=why)


def warned(name: str, detail: str, fix: str) -> Check:
    return Check(name=name, status="warn", detail=detail, fix=fix)


def failed(name: str, failure: Failure) -> Check:
    detail = " ".join([failure.message, *(f"({line})" for line in failure.evidence[-1:])])
    return Check(name=name, status="fail", detail=detail, cause=failure.cause, fix=failure.fix)
