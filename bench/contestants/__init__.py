"""One module a library, used as its manual shows, with default settings except where a limit would end a workload.

A contestant is named `module` or `module-variant`. A module has:

- `agent(workload, functions, url, variant)`: a context manager that gives a function from a prompt to the final answer;
- `definer(url)`: gives a function from functions to their API definitions;
- `caller(functions, url)`: gives a function that validates and runs a reply's calls, and returns each result's text.
"""
