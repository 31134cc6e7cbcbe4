"""All that one rank remembers of a state's past."""

from dataclasses import dataclass, field

from shoal._elastic.bookmarks import LastStep
from shoal._elastic.commits import Journal
from shoal._elastic.own import Own
from shoal._elastic.replicas import ReplicaCheck
from shoal._elastic.restart import Resharder
from shoal._elastic.roots import RootValues


@dataclass
class Records:
    journal: Journal
    has_started: bool = False
    last_step: LastStep = field(default_factory=LastStep)
    own: Own = field(default_factory=Own)
    roots: RootValues = field(default_factory=RootValues)
    replicas: ReplicaCheck = field(default_factory=ReplicaCheck)
    resharder: Resharder = field(default_factory=Resharder)
