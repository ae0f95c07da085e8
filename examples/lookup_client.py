"""Looks a schedule up on a server, with only the standard library.

python lookup_client.py http://127.0.0.1:8000
"""

import json
import sys
from urllib.request import Request, urlopen

body = {"workload": {"op": "matmul", "m": 512, "n": 512, "k": 512}, "target": "cpu:avx2"}
# A server that takes tokens also needs "Authorization": "Bearer ...".
headers = {"Content-Type": "application/json"}
with urlopen(Request(f"{sys.argv[1]}/v1/lookup", json.dumps(body).encode(), headers)) as response:
    answer = json.load(response)
assert answer["schedule"]["version"] == 1
print(answer["match"], answer["schedule"]["stages"][0]["loops"])
