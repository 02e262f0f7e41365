// Sphinx's weights, plus a preference for the guide among pages that match equally well.
var Scorer = {
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
  score([page, _title, _anchor, _description, score]) {
    if (page.startsWith("docs/guide/")) return score + 1;
    return page.startsWith("docs/") && !page.startsWith("docs/internals/") ? score : score - 1;
  },
};
