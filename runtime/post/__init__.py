"""The daemons' part in the post, which carries messages from rank to rank with no negotiation."""
