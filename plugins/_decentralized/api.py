"""The decentralized names that every plugin exports, with their other spellings."""

from shoal._decentralized.neighbors import (
    hierarchical_neighbor_allreduce as hierarchical_neighbor_allreduce,
)
from shoal._decentralized.neighbors import (
    hierarchical_neighbor_allreduce_nonblocking as hierarchical_neighbor_allreduce_nonblocking,
)
from shoal._decentralized.neighbors import neighbor_allgather as neighbor_allgather
from shoal._decentralized.neighbors import (
    neighbor_allgather_nonblocking as neighbor_allgather_nonblocking,
)
from shoal._decentralized.neighbors import neighbor_allreduce as neighbor_allreduce
from shoal._decentralized.neighbors import (
    neighbor_allreduce_nonblocking as neighbor_allreduce_nonblocking,
)
from shoal._decentralized.neighbors import pair_gossip as pair_gossip
from shoal._decentralized.neighbors import pair_gossip_nonblocking as pair_gossip_nonblocking
from shoal._decentralized.topology import get_skip_negotiate_stage as get_skip_negotiate_stage
from shoal._decentralized.topology import in_neighbor_machine_ranks as in_neighbor_machine_ranks
from shoal._decentralized.topology import in_neighbor_ranks as in_neighbor_ranks
from shoal._decentralized.topology import is_machine_topo_weighted as is_machine_topo_weighted
from shoal._decentralized.topology import is_topo_weighted as is_topo_weighted
from shoal._decentralized.topology import load_machine_topology as load_machine_topology
from shoal._decentralized.topology import load_topology as load_topology
from shoal._decentralized.topology import out_neighbor_machine_ranks as out_neighbor_machine_ranks
from shoal._decentralized.topology import out_neighbor_ranks as out_neighbor_ranks
from shoal._decentralized.topology import set_machine_topology as set_machine_topology
from shoal._decentralized.topology import set_skip_negotiate_stage as set_skip_negotiate_stage
from shoal._decentralized.topology import set_topology as set_topology
from shoal._decentralized.windows import (
    get_current_created_window_names as get_current_created_window_names,
)
from shoal._decentralized.windows import get_win_version as get_win_version
from shoal._decentralized.windows import (
    turn_off_win_ops_with_associated_p as turn_off_win_ops_with_associated_p,
)
from shoal._decentralized.windows import (
    turn_on_win_ops_with_associated_p as turn_on_win_ops_with_associated_p,
)
from shoal._decentralized.windows import win_accumulate as win_accumulate
from shoal._decentralized.windows import win_accumulate_nonblocking as win_accumulate_nonblocking
from shoal._decentralized.windows import win_associated_p as win_associated_p
from shoal._decentralized.windows import win_create as win_create
from shoal._decentralized.windows import win_free as win_free
from shoal._decentralized.windows import win_get as win_get
from shoal._decentralized.windows import win_get_nonblocking as win_get_nonblocking
from shoal._decentralized.windows import win_lock as win_lock
from shoal._decentralized.windows import win_mutex as win_mutex
from shoal._decentralized.windows import win_poll as win_poll
from shoal._decentralized.windows import win_put as win_put
from shoal._decentralized.windows import win_put_nonblocking as win_put_nonblocking
from shoal._decentralized.windows import win_update as win_update
from shoal._decentralized.windows import win_update_then_collect as win_update_then_collect
from shoal._decentralized.windows import win_wait as win_wait

neighbor_allreduce_async = neighbor_allreduce_nonblocking
neighbor_allgather_async = neighbor_allgather_nonblocking
hierarchical_neighbor_allreduce_async = hierarchical_neighbor_allreduce_nonblocking
pair_gossip_async = pair_gossip_nonblocking
neighbor_win_put = win_put
neighbor_win_put_nonblocking = win_put_async = win_put_nonblocking
neighbor_win_get = win_get
neighbor_win_get_nonblocking = win_get_async = win_get_nonblocking
neighbor_win_accumulate = win_accumulate
neighbor_win_accumulate_nonblocking = win_accumulate_async = win_accumulate_nonblocking
