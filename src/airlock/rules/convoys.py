"""Admits the calls that follow an admitted one in its batch to the same target, with one pass over their gates, and one
over the accounts of each party of calls that differ only in size.

This is a short cut, and decides nothing: it takes calls only while every budget and gate plainly has room, and leaves
the first that might not fit to `admission.admit`.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from airlock.money import MAX_CHARGE
from airlock.rules import breaker, budgets, keys
from airlock.rules.budgets import UNLIMITED
from airlock.rules.calls import Call, Grant
from airlock.rules.lineages import NO_ACCOUNT
from airlock.rules.plans import Stakes, stakes_for
from airlock.rules.transaction import Transaction

_party_of = attrgetter("client", "run", "model", "user", "tags", "free")


class Convoy:
    def __init__(self, txn: Transaction, leader: Call, granted: Grant, after_id: str) -> None:
        """The calls' ids must rise from `after_id`, which shows that none is a repeat."""
        self._txn, self._after_id, self._mark = txn, after_id, granted.mark
        self._target = target = leader.candidates[granted.candidate].target
        self._now = now = granted.hold.at
        self._gates = gates = stakes_for(txn, leader, target, now).plan.gates
        self._most_calls = min([gate.calls_free(now) for gate in gates], default=UNLIMITED)
        self._most_tokens = min([gate.tokens_free(now) for gate in gates], default=UNLIMITED)
        self._usual_output = gates[-1].pace.mean_output if gates else 0
        self._grants: list[Grant] = []
        self._sent = (0, 0, 0)  # calls, and tokens in and out

    def admit(self, calls: Iterable[Call], awaited: Callable[[tuple[str, ...]], bool] | None) -> list[Grant]:
        """Grants for the first of `calls`. `awaited` says whether anyone waits for some accounts."""
        for _, alike in groupby(calls, _party_of) if self._most_calls > 0 else ():
            party = list(alike)
            stakes = stakes_for(self._txn, party[0], self._target, self._now)
            if not self._is_plain(party[0], stakes) or (awaited and awaited(stakes.keys)):
                break
            if self._admit_party(party, stakes) < len(party):
                break
        if self._grants:
            self._pass_gates()
        return self._grants

    def _is_plain(self, call: Call, stakes: Stakes) -> bool:
        """Whether only money and the convoy's gates could stop it."""
        plan = stakes.plan
        if plan.paused or plan.counting or plan.free or stakes.shadowed or call.client.policy.shadow:
            return False
        if plan.breakers.tick and breaker.has_block(plan.breakers, call.client.id, plan.target.model):
            return False
        return plan.gates is self._gates and self._now >= plan.conduct.until and not stakes.run.refusal

    def _admit_party(self, party: list[Call], stakes: Stakes) -> int:
        """Returns how many it took."""
        first, txn, target, mark, after_id = party[0], self._txn, self._target, self._mark, self._after_id
        run, policy = first.run, first.client.policy
        if policy.pipeline_parallel and run.pipeline:
            party = party[: max(0, policy.pipeline_parallel - stakes.run.stakes[0][1].open)]
        free, headroom = budgets.margins(stakes.bounds)
        limited, each = free < UNLIMITED, UNLIMITED
        if not run.task:  # each call is a task of its own
            each = budgets.margins([bound for bound in stakes.bounds if bound[0] is NO_ACCOUNT])[0]
            free = budgets.margins([bound for bound in stakes.bounds if bound[0] is not NO_ACCOUNT])[0]
        template = stakes.hold(first, self._now)
        (sent, sent_in, sent_out), before, last_id = self._sent, free, txn.node + "."
        for call in party[: self._most_calls - sent]:
            candidate = call.candidates[0]
            cap, tokens_in = candidate.cap, candidate.input_tokens
            if candidate.target is not target or cap is None or candidate.fixed is None:
                break
            need = least = budgets.cost(candidate, cap)
            if need > free or need > each or need > MAX_CHARGE or not after_id < call.id < last_id:
                break
            if target.counts_cap and candidate.cap_is_sent:
                tokens_out = cap * candidate.choices
            else:
                tokens_out = min(cap, self._usual_output)
            if sent_in + sent_out + tokens_in + tokens_out > self._most_tokens:
                break
            if cap > policy.min_output_tokens:
                least = budgets.least_cost(candidate, policy)
            free, after_id = free - need, call.id
            sent, sent_in, sent_out = sent + 1, sent_in + tokens_in, sent_out + tokens_out
            txn.records[key := keys.HOLDS + after_id] = hold = replace(
                template,
                call=after_id,
                nanos=need,
                least=least if limited else 0,
                input_tokens=tokens_in,
                output_tokens=tokens_out,
                cap=cap if candidate.per_million else 0,
            )
            txn.changed.add(key)
            grant = Grant(hold, None, (free if free < each - need else each - need, headroom) if limited else None)
            if mark:
                grant.mark = (mark[0] + sent, mark[1] + sent_in, mark[2] + sent_out)
            self._grants.append(grant)
        if taken := sent - self._sent[0]:
            self._sent, self._after_id = (sent, sent_in, sent_out), after_id
            stakes.take(txn, before - free, taken)
        return taken

    def _pass_gates(self) -> None:
        """The leader has marked them as changed. The calls share the last one's view of the limits."""
        last = self._grants[-1]
        for gate in self._gates:
            gate.take(last, *self._sent, self._now)
        requests, tokens, ramping = last.requests, last.tokens, last.ramping
        for grant in self._grants:
            grant.requests, grant.tokens, grant.ramping = requests, tokens, ramping
