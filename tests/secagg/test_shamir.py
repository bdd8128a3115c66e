import shamirs
from hypothesis import given
from hypothesis import strategies as st

from hushfed.secagg.shamir import PRIME, combine, new_secret, rebuild, split

SECRETS = st.integers(0, PRIME - 1)


@given(SECRETS, st.integers(2, 12), st.randoms())
def test_another_library_reads_our_shares(secret, threshold, random):
    shares = split(secret.to_bytes(32), threshold, random.sample(range(10_000), 15))
    chosen = dict(random.sample(sorted(shares.items()), threshold))
    theirs = [shamirs.share(at + 1, int.from_bytes(share), PRIME) for at, share in chosen.items()]
    assert shamirs.interpolate(theirs) == secret == int.from_bytes(combine(chosen))
    # One share fewer lies on a polynomial of lower degree only by a chance of 1 in PRIME.
    chosen.popitem()
    assert int.from_bytes(combine(chosen)) != secret


@given(SECRETS, st.integers(2, 12), st.randoms())
def test_we_read_another_librarys_shares(secret, threshold, random):
    shares = random.sample(list(shamirs.shares(secret, 15, PRIME, threshold)), threshold)
    ours = {share.index - 1: share.value.to_bytes(32) for share in shares}
    assert int.from_bytes(combine(ours)) == secret


def test_liars_are_named_and_then_cost_no_search():
    secret, liars, tries = new_secret(), set(), []
    shares = split(secret, 10, range(14)) | {2: new_secret(), 9: new_secret(), 10: new_secret()}

    def genuine(candidate):
        tries.append(candidate)
        return candidate == secret

    assert rebuild(shares, 10, genuine, liars) == secret and liars == {2, 9, 10}
    tries.clear()
    assert rebuild(shares, 10, genuine, liars) == secret and len(tries) == 1


def test_the_search_for_sound_shares_is_bounded():
    tries = []
    assert rebuild({at: new_secret() for at in range(60)}, 5, tries.append, set()) is None
    assert len(tries) == 4096
