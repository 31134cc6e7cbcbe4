"""Decides who is in the job, as pure logic. Nothing here touches a socket or a clock."""
