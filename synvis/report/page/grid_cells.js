// The kinds of grid, and the content of their cells.

// `hasNounAnswers`: the answers' captions are not verbs. `isRanked`: its tags can be ranked by their item count.
const GRID_KINDS = {
  noise: { title: "Likely noise", layout: "image", isRanked: true, note: "The least fitting come first. Keep says that the tag is right, and Drop leaves the image out of that tag." },
  tag: { title: "All of a tag", layout: "image", isRanked: true, note: "Every image of one tag, the least fitting first. Decided images stay here, and the rest does not include them." },
  quality: { title: "Quality issues", layout: "image", isRanked: true, note: "By issue, the worst first. By default, exports leave out blank and placeholder images. Keep and Drop decide the whole image, whatever its issue." },
  duplicates: { title: "Duplicates", layout: "image-pair", isRanked: true, hasNounAnswers: true, note: "Is the right image a copy of the left? Label conflicts come first, then leaks. Different does not apply to exact copies." },
  leaks: { title: "Leaks", layout: "image-pair", isRanked: true, hasNounAnswers: true, note: "Copies in two splits. Exports leave out each copy of a validation or test image, unless you answer Different." },
  label_suggestions: { title: "Label suggestions", layout: "image", isRanked: true, note: "Tags that images may lack, the likeliest first. Add puts the tag on the image in exports." },
  non_visual: { title: "Non-visual tags", layout: "tag", note: "Tags that say little about the picture, the least visual first. Drop leaves a tag out of exports, in every split; Keep overrides --min-visualness." },
  merges: { title: "Suggested merges", layout: "tag-pair", note: "Tags that may mean the same, the likeliest first." },
  doubts: { title: "Doubtful merges", layout: "tag-pair", note: "Tags that were merged, the least certain first. Merge confirms it." },
  parents: { title: "Parents", layout: "tag-pair", hasNounAnswers: true, note: "Is the first tag a kind of the second? The least certain come first. Is not leaves the first without a parent." },
};
const GRID_TAG_THUMBNAIL_COUNT = 3;

const formatIssueName = (issue) => issue.replaceAll("_", " ");
const formatTagNames = (tags) => tags.map(getDisplayName).join(", ") || "no tag";
const createGridCaption = (text, className = "") => createElement("div", { className: `grid-caption ${className}`, title: text || "" }, text);

function createGridThumbnail(image, ...badges) {
  const enlargeButton = createElement("button", { className: "grid-enlarge", tabIndex: -1, ariaLabel: "Enlarge the image", title: "Enlarge", value: image }, "⤢");
  return createElement("div", { className: "grid-thumbnail" }, createThumbnail(dataSource.getThumbnailUrl(image)), enlargeButton, badges);
}

function renderGridImage({ images: [image], splits: [split] = [], tags, score, status = "fits", suggested, issues }, kind, isProtected) {
  const mark = joinParts(score?.toFixed(2), (kind === "tag" || status !== "noise") && STATUS_CAPTIONS[status]);
  return [
    createGridThumbnail(image, mark && createElement("small", { className: `grid-score ${kind === "tag" ? status : ""}` }, mark),
      split && createElement("small", { className: isProtected ? "grid-split protected" : "grid-split" }, split)),
    createGridCaption(`${kind === "label_suggestions" ? "+ " : ""}${formatTagNames(tags)}`),
    createGridCaption(issues?.map(formatIssueName).join(", ") ?? (suggested && `→ ${getDisplayName(suggested)}`), "secondary"),
  ];
}

function renderGridImagePair({ images, splits, tags, copyTags, conflict, leak, exact }) {
  const sides = [tags, copyTags].map((sideTags, side) => createElement("div", {},
    createGridThumbnail(images[side], splits[side] && createElement("small", { className: "grid-split" }, splits[side])), createGridCaption(formatTagNames(sideTags))));
  return [createElement("div", { className: "grid-sides" }, sides),
    createGridCaption(joinParts(conflict && "label conflict", leak && "leak", exact ? "exact copy" : "near copy"), "secondary")];
}

// The thumbnails are filled in when their galleries arrive.
function renderGridTags({ tags, score, note }, kind) {
  const maxCount = 2 * GRID_TAG_THUMBNAIL_COUNT / tags.length;
  function renderSide(tag, side) {
    const examples = createElement("div", { className: "grid-examples" });
    if (data.images > 0) {
      Promise.resolve(dataSource.getGallery(tag, 2 * maxCount)).then(([, , tagRows]) => examples.append(
        ...tagRows.toSorted((a, b) => isRejected(a[2]) - isRejected(b[2])).slice(0, maxCount).map(([image]) => createGridThumbnail(image))));
    }
    return createElement("div", {}, createGridCaption(`${kind === "parents" && side ? "a kind of " : ""}${getDisplayName(tag)}`, "name"), examples);
  }
  const scoreText = score !== null && (kind === "non_visual" ? `visualness ${score.toFixed(2)}` : `${Math.round(100 * score)}% likely`);
  return [createElement("div", { className: "grid-sides" }, tags.map(renderSide)), createGridCaption(joinParts(scoreText, note), "secondary")];
}

function renderGridItem(item, kind, isProtected) {
  const render = { "image": renderGridImage, "image-pair": renderGridImagePair }[GRID_KINDS[kind].layout] ?? renderGridTags;
  return render(item, kind, isProtected);
}
