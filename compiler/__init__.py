"""The graph compiler: from a model to an execution plan. Internal; users import `npusim`."""
