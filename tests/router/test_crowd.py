from contextlib import ExitStack

import pytest

from baton.core.errors import RequestError
from baton.router.access.crowd import Crowd
from baton.rpc.keys import Tenant

FLOOD, QUIET, HEAVY = Tenant("flood"), Tenant("quiet"), Tenant("heavy", 3)


@pytest.fixture
def crowd():
    with ExitStack() as stack:

        def enter(tenant, count):
            for _ in range(count):
                crowd.check_room(tenant)
                stack.enter_context(crowd.holding(tenant)), stack.enter_context(crowd.working(tenant, 0, 1))

        (crowd := Crowd(8)).enter = enter
        yield crowd


@pytest.mark.parametrize(("tenant", "share"), [(FLOOD, 0), (QUIET, 4), (HEAVY, 6)])
def test_a_full_router_takes_a_tenant_up_to_its_share(crowd, tenant, share):
    crowd.enter(FLOOD, 8)
    crowd.enter(tenant, share)
    with pytest.raises(RequestError, match="limit of 8"):
        crowd.enter(tenant, 1)


def test_a_tenant_waits_only_for_as_much_of_others_work_as_it_has_itself(crowd):
    assert (crowd.part_ahead(QUIET, 0), crowd.part_ahead(QUIET, 100)) == (1, 0)
    crowd.enter(FLOOD, 7)
    assert (crowd.part_ahead(FLOOD, 0), crowd.part_ahead(QUIET, 0)) == (1, 0)
    crowd.enter(QUIET, 1)
    assert (crowd.part_ahead(FLOOD, 0), crowd.part_ahead(QUIET, 0)) == (1, 2 / 8)
