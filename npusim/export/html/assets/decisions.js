// The compiler's decisions.

import { element, facts } from "./elements.js";
import { distinct, groupBy } from "./format.js";
import { numbers, table } from "./table.js";

export function decisionTable(run) {
  const decisions = [
    ...run.decisions.map((decision) => ({ ...decision, outcome: decision.applied ? "applied" : "declined" })),
    ...run.elided.map(({ node, op, reason }) => ({
      stage: "planning",
      rule: op,
      outcome: "needs no task",
      layers: [node],
      detail: reason,
    })),
  ];
  const alike = groupBy(decisions, ({ stage, rule, outcome, detail }) =>
    JSON.stringify([stage, rule, outcome, detail]),
  );
  const rows = [...alike.values()].map((members) => ({
    ...members[0],
    count: members.length,
    layers: distinct(members.flatMap((own) => own.layers)).join(", "),
  }));
  const columns = [
    { title: "Pass", value: (row) => row.stage },
    { title: "Rule", value: (row) => row.rule },
    {
      title: "Outcome",
      value: (row) => row.outcome,
      show: (text) => element(text === "declined" ? "span.tag.cut.notable" : "span.tag.cut", {}, text),
    },
    numbers("Times", 0, (row) => row.count),
    { title: "What, or why not", value: (row) => row.detail },
    { title: "Layers", value: (row) => row.layers, cut: true },
  ];
  return table("decisions.csv", columns, rows, {
    pageSize: 12,
    detail: (row) => facts([["Layers", row.layers || "None"]]),
  });
}
