import asyncio
import shutil
import weakref

from extproc.tokenization.store import TokenizerSource, TokenizerStore
from tests.support import RECORDINGS, until


async def test_equal_tokenizers_are_shared_and_unused_ones_are_dropped(demo_model, tmp_path):
    store = TokenizerStore()
    copy = str(shutil.copytree(demo_model, tmp_path / "copy"))
    sources = [TokenizerSource(name) for name in (demo_model, demo_model, copy, str(RECORDINGS / "tiny-bos"))]
    one, same, equal, other = await asyncio.gather(*map(store.load, sources))
    assert one is same
    assert one.encoder is equal.encoder is not other.encoder
    encoder = weakref.ref(one.encoder)
    del one, same, equal
    await until(lambda: encoder() is None)
    assert [store.loaded(source) for source in sources] == [None, None, None, other]
