"""The decisions of an elastic job, as pure logic. Nothing here touches a socket or a clock."""
