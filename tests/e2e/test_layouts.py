"""Routing to simulated engines with windows, images and ranks."""

import pytest

from tests.support import until
from tests.support.rig import CHAT, chat, text

WINDOWED = {"cache_groups": ("window:128", "window:128", "full")}
IMAGES = {"image_token": "<|endoftext|>"}


async def test_questions_on_one_document_stay_together_although_the_second_hits_nothing(rig):
    engines, picker, front = await rig.pool(3, **WINDOWED)
    for _ in range(3):
        document = text(700)
        replies = []
        for _ in range(3):
            body = chat(f"{document} {text(200)}")
            expected = await picker.holds(CHAT, body, "expected_tokens")
            replies.append(await front.send(CHAT, body))
            assert expected[replies[-1].engine] == replies[-1].cached
            await picker.settled(*engines)
        assert len({reply.engine for reply in replies}) == 1
        assert [reply.cached > 500 for reply in replies] == [False, False, True]


async def test_each_rank_behind_one_port_is_an_endpoint_and_keeps_its_conversations(rig):
    (engine,), picker, front = await rig.pool(1, ranks=3)

    async def settled():
        rows = (await picker.state())["endpoints"]
        seen = [
            (row["address"], row["rank"], row["events_connected"], row["sequence"], row["in_flight"]) for row in rows
        ]
        return seen == [(engine.address, rank, True, sequence, 0) for rank, sequence in enumerate(engine.sequences)]

    await until(settled)
    ranks = {}
    for _ in range(6):
        opening = text(900)
        ranks[opening] = (await front.send(CHAT, chat(opening))).headers["x-sim-rank"]
        await until(settled)
    assert set(ranks.values()) == {"0", "1", "2"}
    for opening, rank in ranks.items():
        reply = await front.send(CHAT, chat(opening, "Yes.", "Why?"), headers={"X-data-parallel-rank": "1"})
        assert (reply.headers["x-sim-rank"], reply.cached > 800) == (rank, True)
        await until(settled)
    report = (await picker.send("/doctor", b"")).json
    (layout,) = [each for each in report["checks"] if each["name"] == "layout"]
    assert (report["ok"], layout["endpoints"]) == (True, [engine.address, f"{engine.address}/1", f"{engine.address}/2"])


def with_image(url, *turns):
    return chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}], *turns)


async def test_an_image_is_matched_by_its_hash_and_never_fetched(rig):
    engines, picker, front = await rig.pool(2, **IMAGES)
    (elsewhere,) = await rig.engines(1)
    urls = [f"http://{elsewhere.address}/{name}.png" for name in ("one", "two")]
    first = await front.send(CHAT, with_image(urls[0], "A cat.", text(100)))
    await picker.settled(*engines)
    for url in urls:
        body = with_image(url, "A cat.", text(20))
        predicted = await picker.holds(CHAT, body)
        reply = await rig.direct(next(each for each in engines if each.address == first.engine)).send(CHAT, body)
        assert predicted[first.engine] == reply.cached
        assert (reply.cached >= 144) == (url == urls[0])
    assert not elsewhere.requests


async def test_without_a_render_route_images_are_approximate_and_the_doctor_names_the_flag(rig):
    _, picker, front = await rig.pool(1, render=False, **IMAGES)
    assert (await front.send(CHAT, with_image("data:image/png;base64,AAAA"))).status == 200
    await picker.reaches('kvpick_fallbacks_total{reason="engine-unavailable"}', 1)
    checks = {each["name"]: each for each in (await picker.send("/doctor", b"")).json["checks"]}
    assert (checks["media"]["level"], "--enable-scale-out" in checks["media"]["detail"]) == ("warning", True)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"cache_groups": ("window:256",)}, "1 sliding-window of 256 tokens, in blocks of 16. Predictions are exact."),
        (
            {"cache_groups": ("mamba", "mamba", "mla")},
            "1 mla, in blocks of 16; 2 mamba, in blocks of 16. Predictions are exact",
        ),
        ({"cache_groups": ("chunked:256", "full")}, "Predictions are approximate. Its chunked-attention layers"),
        ({"speculation": "lookahead"}, "covers the tokens after it"),
    ],
)
async def test_the_doctor_gives_each_endpoints_layout(rig, config, words):
    _, picker, _ = await rig.pool(1, **config)
    report = (await picker.send("/doctor", b"")).json
    (layout,) = [each for each in report["checks"] if each["name"] == "layout"]
    assert (report["ok"], words in layout["detail"]) == (True, True), layout
