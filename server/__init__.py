"""The REST service and its dashboard.

The server's own process only checks access and copies bytes. Child processes do the work, so a slow
request cannot hold up the others, and can be stopped. A request takes this way:

    access -> dispatch -> lane -> children ==wire==> answering -> routes

- `app` puts the server together from its `settings`.
- `access` checks who is asking, and `dispatch` picks a `lane` for the kind of request.
- A lane shares its `children` among clients, who wait for `turns`. The `template` process forks the
  children, and `wire` has the messages that go to them and back.
- `answering` is a child's main loop. It runs the `routes`, which `api` gathers and `schema`
  completes the description of.
- The routes share one `service`. `lookups` answers lookups, and `slow_work` does whatever needs the
  search or the cost model.
- `replies` and `problems` make the responses, and `metrics` counts them.

This package may import `tuner` and every package below that. It may not import `tilewright`.
"""
