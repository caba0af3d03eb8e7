// The hierarchy as an ARIA tree. A synset's children are fetched when it is expanded.

const TREE_PAGE_SIZE = 20;

function createTreeSource() {
  if (isEditable) return (parent, start, count) => getJson("tree", { parent, start, count });
  const itemsByParent = new Map(data.answers.tree);
  return (parent, start, count) => createArrayPager(itemsByParent.get(parent) ?? [])(start, count);
}

function enableTreeKeys(tree) {
  tree.addEventListener("focusin", ({ target }) => {
    tree.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
    target.closest("[role=treeitem]").tabIndex = 0;
  });
  tree.addEventListener("keydown", (event) => {
    const item = event.target.closest("[role=treeitem]"), items = [...tree.querySelectorAll("[role=treeitem]")], index = items.indexOf(item);
    const action = {
      ArrowDown: () => items[index + 1]?.focus(),
      ArrowUp: () => items[index - 1]?.focus(),
      Home: () => items[0].focus(),
      End: () => items.at(-1).focus(),
      ArrowRight: () => item.ariaExpanded === "false" ? item.setExpanded(true) : item.querySelector("[role=treeitem]")?.focus(),
      ArrowLeft: () => item.ariaExpanded === "true" ? item.setExpanded(false) : item.parentElement.closest("[role=treeitem]")?.focus(),
      Enter: () => item.activate(),
    }[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
}

function drawHierarchy() {
  const fetchChildren = createTreeSource();
  const shownCountByParent = new Map([[null, TREE_PAGE_SIZE]]); // the expanded synsets, which a refresh restores

  async function renderNode([tag, name, imageCount, totalCount, childCount]) {
    const toggle = createElement("span", { className: "toggle", ariaHidden: "true" });
    const counts = joinParts(data.images > 0 && formatCount(totalCount, "image"), totalCount > imageCount && `${formatNumber(imageCount)} of its own`,
      childCount > 0 && formatCount(childCount, "child", "children"));
    const activate = () => urlState.updateParams({ show: tag, at: "synsets" });
    const link = createElement("span", { className: "link", onclick: activate }, getDisplayName(name));
    const item = createElement("li", { role: "treeitem", tabIndex: -1, ariaLabel: joinParts(getDisplayName(name), counts), activate },
      createElement("div", {}, toggle, link, " ", createElement("small", {}, counts)));
    if (!childCount) return item;
    item.setExpanded = async (isExpanded) => {
      item.ariaExpanded = String(isExpanded);
      item.querySelector("ul")?.remove();
      if (!isExpanded) return shownCountByParent.delete(tag);
      await appendChildren(item.appendChild(createElement("ul", { role: "group" })), tag, shownCountByParent.get(tag) ?? TREE_PAGE_SIZE);
    };
    toggle.onclick = () => item.setExpanded(item.ariaExpanded === "false");
    await item.setExpanded(shownCountByParent.has(tag));
    return item;
  }

  // Appends `count` more children of the tag `parent` to `list`, and returns the first of them.
  async function appendChildren(list, parent, count, start = 0) {
    shownCountByParent.set(parent, start + count);
    const { items, total } = await fetchChildren(parent, start, count), end = start + items.length;
    const nodes = await Promise.all(items.map(renderNode));
    list.append(...nodes);
    if (end < total) {
      const moreItem = createElement("li", { role: "treeitem", tabIndex: -1 },
        createElement("div", {}, createElement("span", { className: "link" }, `Show more: ${formatNumber(end)} of ${formatNumber(total)} are shown`)));
      moreItem.onclick = moreItem.activate = async () => {
        moreItem.onclick = moreItem.activate = () => {};
        (await appendChildren(list, parent, Math.min(end, 10 * TREE_PAGE_SIZE), end))?.focus();
        moreItem.remove();
      };
      list.append(moreItem);
    }
    return nodes[0];
  }

  const view = createReactiveView(async () => {
    const tree = createElement("ul", { role: "tree", ariaLabel: "Hierarchy of synsets" });
    const firstItem = await appendChildren(tree, null, Math.min(shownCountByParent.get(null), 100 * TREE_PAGE_SIZE));
    if (!firstItem) return createElement("p", {}, "No synset has a parent.");
    firstItem.tabIndex = 0;
    enableTreeKeys(tree);
    return tree;
  });
  appendSection("hierarchy", "Hierarchy", "Each synset is a kind of the one above it, and its count includes its descendants' images. "
    + "Synsets with neither parent nor child are not listed. Arrow keys move and expand; Enter opens the synset.", view);
}
