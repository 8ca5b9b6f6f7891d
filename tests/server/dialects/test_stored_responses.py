import asyncio
import json
import random
import shutil
import sqlite3
import stat

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.core.configuration.settings import Settings
from corral.core.errors import InvalidRequest, StorageError
from corral.core.util.units import MIB
from corral.server.response_store import ResponseStore, Stored
from corral.store.local.files import used_bytes
from tests.support.helpers import SMOL, serving, succeeding

ASK = {"model": SMOL, "input": "My secret plan", "max_output_tokens": 3, "temperature": 0}


def stored(own_id, *texts, answer="Yes"):
    output = [{"id": f"msg_{own_id}", "content": answer}]
    response = {"id": own_id, "output": output, "tools": [], "instructions": None}
    return Stored(response, [{"role": "user", "content": text} for text in texts])


def bytes_in(home):
    return b"".join(path.read_bytes() for path in home.glob("responses/*"))


def test_they_outlast_a_kill_and_are_their_owners_alone(own_home, tmp_path):
    with serving(tmp_path) as server:
        made = httpx2.post(f"{server.url}/v1/responses", json=ASK, timeout=60).json()
        server.process.kill()
    paths = [own_home / "responses", *own_home.glob("responses/*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert json.loads(succeeding("df", "--json").stdout)["responses_bytes"] > 0
    succeeding("prune")
    with serving(tmp_path) as server:
        url = f"{server.url}/v1/responses/{made['id']}"
        assert httpx2.get(url).json() == made
        assert b"secret plan" in bytes_in(own_home)
        httpx2.delete(url)
        assert b"secret plan" not in bytes_in(own_home)


def test_with_no_cache_they_stay_in_ram_and_one_over_the_quota_says_so(own_home, tmp_path):
    env = {"CORRAL_CACHE_SIZE": "0", "CORRAL_RESPONSE_QUOTA": "8KiB"}
    with (
        serving(tmp_path, env=env) as server,
        httpx2.Client(base_url=server.url, timeout=60) as http,
    ):
        small = http.post("/v1/responses", json=ASK).json()
        large = ASK | {"metadata": {"notes": "x" * 9000}}
        answer, streamed = (http.post("/responses", json=large | {"stream": s}) for s in (0, 1))
        assert (answer.json()["store"], answer.json()["output"] != []) == (False, True)
        assert "response_quota" in answer.headers["x-corral-notices"]
        assert '"store":false' in streamed.text.rpartition("event:")[2]
        found = [http.get(f"/v1/responses/{each['id']}") for each in (small, answer.json())]
        assert [each.status_code for each in found] == [200, 404]
    assert not (own_home / "responses").exists()


def test_a_reference_gives_the_prompt_of_its_item(http):
    made = http.post("/v1/responses", json=ASK).json()
    (asked,) = http.get(f"/v1/responses/{made['id']}/input_items").json()["data"]
    whole, more = [asked, *made["output"]], {"role": "user", "content": "And?"}
    references = [{"type": "item_reference", "id": item["id"]} for item in whole]
    first, second = (
        http.post("/v1/responses", json=ASK | {"input": [*items, more]}).json()["usage"]
        for items in (whole, references)
    )
    assert first["input_tokens"] == second["input_tokens"] > made["usage"]["total_tokens"]
    assert second["input_tokens_details"]["cached_tokens"] == first["input_tokens"] - 1
    absent = http.post("/v1/responses", json=ASK | {"input": [more, {"id": "msg_0"}]})
    assert (absent.status_code, "input[1]" in absent.text) == (404, True)


def test_a_photo_is_stored_once_and_one_quota_is_not_anothers(tmp_path):
    photo = random.Random(0).randbytes(MIB).hex()

    async def main():
        store = ResponseStore(tmp_path, Settings(response_quota=3 * MIB, max_body=5 * MIB))
        await store.put("bob", stored("b", "Hi"))
        for turn in range(40):
            await store.put("ann", stored(f"a{turn}", *map(str, range(turn % 3)), photo, str(turn)))
        with pytest.raises(StorageError, match="quota of 3"):
            await store.put("ann", stored("over", photo[::-1]))
        with pytest.raises(InvalidRequest, match="max_body"):
            await store.items("ann", ["a0_0"] * 3)
        await store.delete("ann", "a39")
        assert used_bytes(tmp_path) < 3 * MIB
        await store.put("bob", stored("c", photo[::-1]))
        assert await store.get("bob", "b") == stored("b", "Hi")
        assert await store.get("ann", "a0") == stored("a0", photo, "0")

    asyncio.run(main())


@pytest.mark.parametrize("later", [Settings(), Settings(cache_size=0)])
def test_they_go_after_thirty_days(tmp_path, later):
    now = [0]

    async def main():
        store = ResponseStore(tmp_path, Settings(), lambda: now[0] * 86400)
        await store.put("", stored("old", "shared", "an old secret"))
        now[0] = 29
        await store.put("", stored("new", "shared"))
        now[0] = 31
        assert await store.get("", "old") is None
        await ResponseStore(tmp_path, later, lambda: now[0] * 86400).expire()
        assert await store.get("", "new") == stored("new", "shared")
        assert b"an old secret" not in bytes_in(tmp_path)

    asyncio.run(main())


def test_a_newer_or_damaged_file_is_named_and_left_alone(tmp_path):
    def put():
        asyncio.run(ResponseStore(tmp_path, Settings()).put("", stored("a", "Hi")))

    (path := tmp_path / "responses" / "responses.sqlite").parent.mkdir()
    sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(StorageError, match="newer Corral"):
        put()
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(StorageError, match="damaged"):
        put()
    assert path.read_bytes() == b"not a database" * 100
    shutil.rmtree(path.parent)
    put()


STEP = st.tuples(
    st.sampled_from("AB"), st.lists(st.sampled_from("xyz"), max_size=4), st.integers(0, 9)
)


@settings(max_examples=60)
@given(st.lists(STEP, max_size=20))
def test_any_order_of_puts_and_deletes_keeps_the_rest_whole_and_leaks_nothing(tmp_path, steps):
    async def main():
        store, kept = ResponseStore(tmp_path, Settings(cache_size=0)), {}
        for at, (caller, texts, victim) in enumerate(steps):
            kept[caller, str(at)] = stored(str(at), *texts)
            await store.put(caller, kept[caller, str(at)])
            assert await store.delete(caller, str(victim)) == bool(
                kept.pop((caller, str(victim)), None)
            )
        for (caller, own_id), expected in kept.items():
            assert await store.get(caller, own_id) == expected
            await store.delete(caller, own_id)
        left = "SELECT (SELECT count(*) FROM items), total(size) FROM usage"
        assert await store._run(lambda database: database.execute(left).fetchone()) == (0, 0)

    asyncio.run(main())
