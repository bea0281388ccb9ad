"""The schema, as the ordered steps that build it. A new store takes every step, and an old one those that it lacks.

A step that has been released never changes, so each spells out its own names and imports none. All the steps run in
one transaction under the store's lock: a process that is killed midway leaves the store as it was.
"""

import json
import secrets

from airlock.store.base import SCHEMA_VERSION, Store


def migrate(store: Store, version: int, today: int) -> None:
    """From `version`, which is 0 for an empty database. `today` counts days from the epoch."""
    for step in (_version_1, _version_2, _version_3)[version:SCHEMA_VERSION]:
        step(store, today)
    store.query(f"UPDATE meta SET schema_version = {SCHEMA_VERSION}")


def _columns(kind: str, names: str) -> str:
    return ", ".join(f"{name} {kind} NOT NULL" for name in names.split())


def _run(store: Store, *statements: str) -> None:
    for statement in statements:
        store.query(statement)


_TOKENS = "input_tokens output_tokens cache_read_tokens cache_write_tokens"
_MEASURES_1 = f"calls nanos estimated overrun shadow_calls shadow_nanos {_TOKENS}"


def _version_1(store: Store, today: int) -> None:
    sql = store.dialect
    _run(
        store,
        f"CREATE TABLE meta ({_columns('BIGINT', 'schema_version version rolled')})",
        "INSERT INTO meta VALUES (1, 0, 0)",
        f"CREATE TABLE records (key {sql.key} PRIMARY KEY, value {sql.blob} NOT NULL) {sql.clustered}",
        f"""CREATE TABLE ledger (seq {sql.serial} PRIMARY KEY, at BIGINT NOT NULL,
            {_columns("TEXT", "day call kind team client pipeline task provider model")},
            {_columns("BIGINT", f"nanos held estimated overrun {_TOKENS}")}, {_columns("TEXT", "shadow accounts")})""",
        f"""CREATE TABLE totals (by_pipeline BIGINT NOT NULL,
            {_columns("TEXT", "day team client provider model pipeline")},
            {_columns("BIGINT", f"{_MEASURES_1} first_seq last_seq")},
            PRIMARY KEY (by_pipeline, day, team, client, provider, model, pipeline)) {sql.clustered}""",
        f"CREATE TABLE carried (account {sql.key} PRIMARY KEY, nanos BIGINT NOT NULL) {sql.clustered}",
    )
    if sql.name == "postgres":
        store.query("ALTER TABLE records SET (fillfactor = 50)")


def _version_2(store: Store, today: int) -> None:
    """A version 1 process checks the version only as it starts. Each of its commits writes `records.value`, and on
    PostgreSQL its lock reads `meta.version`, so renaming those two is what stops one that is still running."""
    _run(
        store,
        "ALTER TABLE meta RENAME COLUMN version TO commits",
        "ALTER TABLE records RENAME COLUMN value TO record",
        f"ALTER TABLE records ADD COLUMN written BIGINT NOT NULL DEFAULT {today}",
        "ALTER TABLE meta ADD COLUMN identity BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE meta ADD COLUMN indexed BIGINT NOT NULL DEFAULT 0",
        f"""CREATE TABLE remains (digest {store.dialect.serial} PRIMARY KEY, spent BIGINT NOT NULL,
            terms {store.dialect.blob} NOT NULL)""",
        f"UPDATE meta SET identity = {1 + secrets.randbelow(2**31 - 1)}",
    )
    _add_call_log(store)
    _regroup_totals(store)
    _move_keys(store)


def _add_call_log(store: Store) -> None:
    """No row is rewritten. The index of labels is built afterwards, in the background."""
    sql = store.dialect
    added = {
        "attempt final": "BIGINT NOT NULL DEFAULT 1",
        "model_name end_user tags outcome": "TEXT NOT NULL DEFAULT ''",
    }
    added["status queued_ms duration_ms truncated saved"] = "BIGINT NOT NULL DEFAULT 0"
    _run(store, *(f"ALTER TABLE ledger ADD COLUMN {n} {kind}" for names, kind in added.items() for n in names.split()))
    if sql.name == "postgres":
        store.query(f"ALTER TABLE ledger ALTER COLUMN call TYPE {sql.key}")
    _run(
        store,
        """CREATE INDEX ledger_unusual ON ledger (call)
            WHERE attempt > 1 OR kind <> 'charge' OR (outcome <> 'ok' AND outcome <> '')""",
        f"""CREATE TABLE blocks (block BIGINT PRIMARY KEY, {_columns("BIGINT", "last_seq first_at last_at")},
            {_columns("TEXT", "first_day last_day")}) {sql.clustered}""",
        f"""CREATE TABLE postings (block BIGINT NOT NULL, {_columns(sql.key, "label value")},
            {_columns("BIGINT", "first_seq last_seq")}, PRIMARY KEY (block, label, value)) {sql.clustered}""",
        f"""CREATE TABLE refusals (seq BIGINT PRIMARY KEY, at BIGINT NOT NULL, call {sql.key} NOT NULL,
            {_columns("TEXT", "team client end_user tags pipeline task provider model model_name")},
            {_columns("TEXT", "outcome detail about")}, {_columns("BIGINT", "status queued_ms duration_ms")})""",
        "CREATE INDEX refusals_by_call ON refusals (call)",
    )


def _regroup_totals(store: Store) -> None:
    """From the old totals and not from the ledger, which retention may have cut."""
    sql, measures = store.dialect, _MEASURES_1.split()
    texts = "period team client provider model model_name detail"
    clustered = f", PRIMARY KEY (grain, {', '.join(texts.split())})" if sql.name == "sqlite" else ""
    store.query(
        f"""CREATE TABLE regrouped (grain BIGINT NOT NULL, {_columns(sql.key, texts)},
            {_columns("BIGINT", f"{_MEASURES_1} truncated saved")}{clustered}) {sql.clustered}"""
    )
    sums, month = ", ".join(f"SUM({name})" for name in measures), "substr(day, 1, 7)"
    for grain, period, *labels in (
        (0, "day", "''", "provider", "model"),
        (1, month, "client", "provider", "model"),
        (2, "day", "client", "provider", "model"),
        (4, "day", "''", "''", "''"),
        (5, month, "''", "''", "''"),
    ):
        groups = ", ".join([period, "team", *(label for label in labels if label != "''")])
        store.query(
            f"""INSERT INTO regrouped SELECT {grain}, {period}, team, {", ".join(labels)}, '', '', {sums}, 0, 0
                FROM totals WHERE by_pipeline = 0 GROUP BY {groups}"""
        )
    outside = ", ".join(f"SUM({name} * (1 - 2 * by_pipeline))" for name in measures)  # all, less the pipelines'
    _run(
        store,
        f"""INSERT INTO regrouped SELECT 3, day, team, '', '', '', '', pipeline, {", ".join(measures)}, 0, 0
            FROM totals WHERE by_pipeline = 1""",
        f"""INSERT INTO regrouped SELECT 3, day, team, '', '', '', '', '', {outside}, 0, 0 FROM totals
            GROUP BY day, team HAVING SUM(calls * (1 - 2 * by_pipeline)) <> 0 OR SUM(nanos * (1 - 2 * by_pipeline)) <> 0
        """,
        "DROP TABLE totals",
        "ALTER TABLE regrouped RENAME TO totals",
    )
    if sql.name == "postgres":  # long labels together can pass the size of an index entry, so they are hashed
        rest = "client || chr(9) || provider || chr(9) || model || chr(9) || model_name || chr(9) || detail"
        store.query(f"CREATE UNIQUE INDEX totals_key ON totals (grain, period, team, hashtextextended({rest}, 0))")
        store.query("ALTER TABLE totals SET (fillfactor = 70)")


def _move_keys(store: Store) -> None:
    """Keys were notes, and become records of their own under the same numbers."""
    old, moved = ("note\tkey\t", "note\tkey\n"), []
    for name, stored in store.query("SELECT key, record FROM records WHERE key > $1 AND key < $2", *old):
        [key] = json.loads(stored)
        record = [key["id"], key["settings"], [[key["digest"], key["id"], None]]]
        record += [key["created_at"], key.get("expires_at"), key.get("revoked_at")]
        moved.append((name.removeprefix("note\t"), json.dumps(record).encode()))
    store.insert("records", ("key", "record"), moved)
    store.query("DELETE FROM records WHERE key > $1 AND key < $2", *old)


def _version_3(store: Store, today: int) -> None:
    _run(store, *(f"ALTER TABLE meta ADD COLUMN {name} BIGINT NOT NULL DEFAULT 0" for name in ("rolling", "passes")))
    store.query("ALTER TABLE meta ADD COLUMN reached TEXT NOT NULL DEFAULT ''")
    if store.dialect.name == "sqlite":
        store.query(
            f"""CREATE TABLE journal (seq INTEGER PRIMARY KEY, {_columns("BIGINT", "era day")},
                folded TEXT, changes BLOB NOT NULL)"""
        )
