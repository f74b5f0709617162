const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
const OPPOSITE_DIRECTION = { ascending: "descending", descending: "ascending" };

/** Sort the rows of a table by the column of `heading`. Empty numeric cells always come last. */
function sortByColumn(heading) {
  const direction = OPPOSITE_DIRECTION[heading.ariaSort] ?? heading.dataset.firstDirection;
  for (const sibling of heading.parentElement.children) sibling.ariaSort = null;
  heading.ariaSort = direction;

  const sign = direction === "ascending" ? 1 : -1;
  const getCell = row => row.cells[heading.cellIndex];
  const getKey = row => parseFloat(getCell(row).dataset.sortKey.replace("inf", "Infinity"));
  const compareRows = heading.classList.contains("number")
    ? (a, b) => isNaN(getKey(a)) - isNaN(getKey(b)) || sign * (getKey(a) - getKey(b))
    : (a, b) => sign * compareNames(getCell(a).textContent, getCell(b).textContent);
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(compareRows));
}

/** Phones hide their scroll bars, so the style sheet marks a table that overflows `scroller`. */
function markOverflow(scroller) {
  const overflowWidth = scroller.scrollWidth - scroller.clientWidth;
  scroller.parentElement.classList.toggle("overflows", overflowWidth > 1);
  scroller.parentElement.classList.toggle("has-more", overflowWidth - scroller.scrollLeft > 1);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortByColumn(heading));
}
for (const scroller of document.querySelectorAll(".scroller")) {
  new ResizeObserver(() => markOverflow(scroller)).observe(scroller);
  scroller.addEventListener("scroll", () => markOverflow(scroller));
}
