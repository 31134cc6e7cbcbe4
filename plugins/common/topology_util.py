"""Static topologies, as networkx graphs, and dynamic schedules."""

from shoal._decentralized.graphs import ExponentialGraph as ExponentialGraph
from shoal._decentralized.graphs import ExponentialTwoGraph as ExponentialTwoGraph
from shoal._decentralized.graphs import FullyConnectedGraph as FullyConnectedGraph
from shoal._decentralized.graphs import GetRecvWeights as GetRecvWeights
from shoal._decentralized.graphs import GetSendWeights as GetSendWeights
from shoal._decentralized.graphs import IsRegularGraph as IsRegularGraph
from shoal._decentralized.graphs import IsTopologyEquivalent as IsTopologyEquivalent
from shoal._decentralized.graphs import MeshGrid2DGraph as MeshGrid2DGraph
from shoal._decentralized.graphs import RingGraph as RingGraph
from shoal._decentralized.graphs import StarGraph as StarGraph
from shoal._decentralized.graphs import SymmetricExponentialGraph as SymmetricExponentialGraph
from shoal._decentralized.schedules import (
    GetDynamicOnePeerSendRecvRanks as GetDynamicOnePeerSendRecvRanks,
)
from shoal._decentralized.schedules import (
    GetExp2DynamicSendRecvMachineRanks as GetExp2DynamicSendRecvMachineRanks,
)
from shoal._decentralized.schedules import (
    GetInnerOuterExpo2DynamicSendRecvRanks as GetInnerOuterExpo2DynamicSendRecvRanks,
)
from shoal._decentralized.schedules import (
    GetInnerOuterRingDynamicSendRecvRanks as GetInnerOuterRingDynamicSendRecvRanks,
)

GetDynamicSendRecvRanks = GetDynamicOnePeerSendRecvRanks
