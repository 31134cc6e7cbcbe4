"""The names that the plugins for JAX and Keras take over unchanged."""

from shoal._collectives.api import Average as Average
from shoal._collectives.api import HorovodInternalError as HorovodInternalError
from shoal._collectives.api import Max as Max
from shoal._collectives.api import Min as Min
from shoal._collectives.api import MismatchError as MismatchError
from shoal._collectives.api import PeerLost as PeerLost
from shoal._collectives.api import ProcessSet as ProcessSet
from shoal._collectives.api import Product as Product
from shoal._collectives.api import Sum as Sum
from shoal._collectives.api import add_process_set as add_process_set
from shoal._collectives.api import allgather_object as allgather_object
from shoal._collectives.api import barrier as barrier
from shoal._collectives.api import broadcast_object as broadcast_object
from shoal._collectives.api import global_process_set as global_process_set
from shoal._collectives.api import is_initialized as is_initialized
from shoal._collectives.api import local_rank as local_rank
from shoal._collectives.api import remove_process_set as remove_process_set
from shoal._collectives.api import shutdown as shutdown
from shoal._collectives.api import start_timeline as start_timeline
from shoal._collectives.api import stop_timeline as stop_timeline
from shoal._joining import init as init
