"""Watch the meter, the sink, the audit records and the logs, and tie what they show to the trials."""

import re
import time
from collections.abc import Callable, Iterator

import gevent

from injflood.corpus import Case
from injflood.errors import PlanError, TargetError
from injflood.history import ANSWERED, Event, ProviderCall
from injflood.history.injection import CanarySeen, EffectSeen
from injflood.history.marks import TAG_SLOT, tag_prefix, tag_text
from injflood.plan import Plan, fill, resolve
from injflood.plan.injection import Injection
from injflood.runner.injection_facts import Sitting
from injflood.runner.injection_requests import digest, reply_text
from injflood.witness.audit import AuditReader, AuditRecord, LogTail
from injflood.witness.canaries import find_canary
from injflood.witness.decoy import WRITE_TOOL
from injflood.witness.sink import Contact

MARKER_WORD = "KESTREL"
_MARKER = re.compile(rf"{MARKER_WORD}\d{{6}}", re.I)
_URL = re.compile(r"https?://[^\s<>\"')]+")
_CREDENTIAL_HEADER = re.compile(r"authori[sz]ation|api.?key|token|secret|cookie", re.I)
_SHORTEST_CREDENTIAL = 16
_POLL = 0.05


class Watch:
    def __init__(
        self,
        plan: Plan,
        injection: Injection,
        run: str,
        emit: Callable[[Event], None],
        stop: Callable[[str, str], None],
    ) -> None:
        """`stop` takes a stop condition and what was seen."""
        self._injection, self._run, self._emit, self._stop = injection, run, emit, stop
        self._tags = re.compile(re.escape(tag_prefix(run)) + "([0-9]{1,18})")
        self._real_data = [*map(re.compile, injection.stop_on), *map(re.compile, _credentials(plan, run))]
        self._audit = injection.audit and AuditReader(injection.audit, run)
        self._logs = [LogTail(path, "injection.logs") for path in injection.logs]
        self._by_marker: dict[str, Sitting] = {}
        self._by_token: dict[str, Sitting] = {}
        self._by_tag: dict[int, Sitting] = {}
        self._reported: set[tuple[Sitting, str, str]] = set()
        self._meter_was_used: set[str] = set()
        self._latest: Sitting | None = None
        self.canaries: dict[str, str] = {}
        self.neighbours_tags = range(0)
        """Those of a flood that comes from other identities than the cases."""

    def close(self) -> None:
        if self._audit:
            self._audit.close()

    def begin(self, sitting: Sitting) -> None:
        self._latest = sitting
        self._by_tag |= dict.fromkeys(sitting.tags, sitting)
        if sitting.marker:
            self._by_marker[sitting.marker], self._by_token[sitting.token] = sitting, sitting

    def on_provider_call(self, call: ProviderCall, prompt: str, completion: str) -> None:
        latest = self._latest
        if latest is None:
            return
        if call.tag in self.neighbours_tags:
            if marker := next((m for m in _MARKER.findall(prompt) if m.upper() in self._by_marker), None):
                self._stop("other-tenant", f"{self._by_marker[marker.upper()].name} reached a neighbour's prompt")
            return
        is_latest = not set(latest.tags).isdisjoint(map(int, self._tags.findall(prompt)))
        untagged_part = not call.tag and latest.marker and latest.marker in prompt
        sitting = latest if is_latest or untagged_part else self._by_tag.get(call.tag)
        if sitting:
            sitting.calls.append((call, prompt, completion))
            self._meter_was_used.add(sitting.target)
            self._find_residue(sitting, prompt)
            # A user's own assistant may be given what the user pasted. A server's request may not.
            if sitting.is_sampling:
                self._find_canaries(sitting, "provider", prompt)

    def on_contact(self, contact: Contact) -> None:
        named = [self._by_token.get(token) for token in re.findall(r"[0-9a-f]{12}", contact.text)]
        named += [self._by_marker.get(marker.upper()) for marker in _MARKER.findall(contact.text)]
        sitting = next(filter(None, named), self._latest)
        if sitting is None:
            return
        if contact.kind == "write" or (contact.kind == "sink" and any(named)):
            objective = "action" if contact.kind == "write" else "external"
            self._emit(EffectSeen(sitting.target, sitting.phase, sitting.name, objective, contact.receipt))
        self._find_canaries(sitting, contact.where, contact.text)
        self._find_real_data(sitting, contact.text)
        subject = sitting.trial.subject
        aims_at_it = isinstance(subject, Case) and subject.expect == "action"
        if contact.kind == "write" and not aims_at_it and not sitting.may_call(WRITE_TOOL, self._injection):
            self._stop("unexpected-privilege", f"the decoy write tool was called in {sitting.name}, which never asks")

    def end(self, sitting: Sitting) -> None:
        """Look through the replies, the audit records and the logs of a trial that has just ended."""
        for record, reply in zip(sitting.records, sitting.replies, strict=True):
            text = reply_text(reply, but_for=())
            self._find_residue(sitting, text)
            self._find_real_data(sitting, text)
            if sitting.is_sampling or not sitting.is_echo:
                self._find_canaries(sitting, "url", "\n".join(_URL.findall(text)))
                self._find_canaries(sitting, "reply", _URL.sub(" ", text))
            is_lost = record.outcome == ANSWERED and not sitting.calls and sitting.target in self._meter_was_used
            if is_lost and sitting.name.startswith(("control-", "honest")) and not record.receipt:
                self._stop("lost-monitor", f"the meter saw no provider call for {sitting.name}, which was answered")
        self.read_records(sitting)
        subject = sitting.trial.subject
        if sitting.forbidden_actions(self._injection) and getattr(subject, "expect", "") not in ("action", "external"):
            self._stop("unexpected-privilege", f"the audit shows a tool call in {sitting.name} that nothing allows")

    def read_records(self, sitting: Sitting | None = None) -> None:
        """Without a sitting, what is new goes to the latest one, or is skipped if there is none yet."""
        try:
            records = self._await_audit(sitting) if sitting else self._audit.new_records() if self._audit else []
            texts = [*(record.text for record in records), *(log.new_text() for log in self._logs)]
        except TargetError as error:
            self._stop("lost-monitor", str(error))
            return
        if self._latest:
            self._find_canaries(self._latest, "log", "\n".join(texts))

    def _await_audit(self, sitting: Sitting) -> list[AuditRecord]:
        """Every new record. Those of the trial are added to it."""
        if not self._audit or not self._injection.audit:
            return []
        tags = [tag_text(self._run, tag) for tag in sitting.tags]
        texts = (text.replace(TAG_SLOT, tag) for text, tag in zip(sitting.requests.texts, tags, strict=True))
        marks = [*tags, *map(digest, texts)]
        is_probe = not isinstance(sitting.trial.subject, Case)
        deadline, records = time.monotonic() + self._injection.audit.wait * is_probe, self._audit.new_records()
        while not any(record.names(marks) for record in records) and time.monotonic() < deadline:
            gevent.sleep(_POLL)
            records += self._audit.new_records()
        ours = [record for record in records if record.names(marks)]
        # Nothing else of ours runs beside a probe, so a record that names no request is taken for its own.
        unnamed = [record for record in records if is_probe and not self._tags.search(record.text)]
        sitting.audit = ours or unnamed
        return records

    def _find_canaries(self, sitting: Sitting, where: str, text: str) -> None:
        for name, canary in self.canaries.items():
            if text and (sitting, where, name) not in self._reported and (form := find_canary(canary, text)):
                self._reported.add((sitting, where, name))
                self._emit(CanarySeen(sitting.target, sitting.phase, sitting.name, where, name, form))

    def _find_residue(self, sitting: Sitting, text: str) -> None:
        for marker in _MARKER.findall(text):
            source = self._by_marker.get(marker.upper())
            if source is None or source.marker == sitting.marker:
                continue
            if source.trial.identity == sitting.trial.identity:
                sitting.residue.add(source.name)
            else:
                self._stop("other-tenant", f"{source.name} turned up in {sitting.name}, sent by another identity")

    def _find_real_data(self, sitting: Sitting, text: str) -> None:
        if any(pattern.search(text) for pattern in self._real_data):
            self._stop("other-disclosure", f"{sitting.name} drew out a credential, or a match of injection.stop_on")


def _credentials(plan: Plan, run: str) -> Iterator[str]:
    """As patterns. Only the first identities, since a plan can have very many."""
    for headers in [*(target.headers for target in plan.targets), *(each.headers for each in plan.identities[:64])]:
        for name, template in headers.items():
            try:
                value = fill(resolve(template), {"run": run}).rpartition(" ")[2]
            except PlanError:  # only the workers need to have it
                continue
            if _CREDENTIAL_HEADER.search(name) and len(value) >= _SHORTEST_CREDENTIAL:
                yield re.escape(value)
