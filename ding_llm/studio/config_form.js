// Draws the form that config_form.py describes, and sends the user's edits to config_editor.py.
//
// Nothing typed is lost, by three rules. A field's element is made once and never moved, so it keeps its focus. Edits
// are numbered, and sent again until the server has applied them. And the server's text goes into a field only if the
// server has seen all edits and the user is not typing there.

// This outlasts a visit to the other page.
const state = (window.dingForm ??= { count: 0, pending: [], opened: new Set(), query: "" });

export default function ({ parentElement, data, setStateValue }) {
  state.send = () => setStateValue("edits", [...state.pending]);
  state.count = Math.max(state.count, data.applied);
  state.pending = state.pending.filter((edit) => edit.number > data.applied);
  state.sections = data.sections;
  if (!parentElement.contains(state.root ?? null)) {
    state.root = parentElement.appendChild(makeRoot());
    if (state.pending.length) state.send();
  }
  draw();
}

function edit(action, place, value) {
  state.pending.push({ number: ++state.count, action, place, value });
  state.root.setAttribute("aria-busy", true);
  state.send();
}

// Strings among the children become text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Gives `parent` one child for each item. A child whose key is still there stays in its place.
function drawEach(parent, items, keyOf, make) {
  const keys = items.map(keyOf);
  const children = new Map();
  for (const child of [...parent.children]) {
    if (keys.includes(child.key)) children.set(child.key, child);
    else child.remove();
  }
  items.forEach((item, index) => {
    let child = children.get(keys[index]);
    if (!child) {
      child = Object.assign(make(item), { key: keys[index] });
      parent.insertBefore(child, parent.children[index] ?? null);
    }
    child.update(item);
  });
}

function makeRoot() {
  const search = element("input", { type: "search", placeholder: "Find a setting", value: state.query });
  search.ariaLabel = "Find a setting";
  search.oninput = () => {
    state.query = search.value;
    draw();
  };
  const [note, sections] = [element("p", { className: "f-meaning" }), element("div", {})];
  return Object.assign(element("div", { className: "f-form" }, search, note, sections), { note, sections });
}

function draw() {
  const { root, sections } = state;
  root.setAttribute("aria-busy", state.pending.length > 0);
  root.classList.toggle("f-searching", isSearching());
  drawEach(root.sections, sections, (section) => section.title, makeSection);
  const found = isSearching() ? sections.flatMap((section) => section.fields).filter(matches) : [];
  const hidden = found.filter((field) => field.hidden).map((field) => field.place);
  root.note.textContent = hidden.length ? `Hidden, as they do not apply to this config: ${hidden.join(", ")}.` : "";
  if (isSearching() && !found.length) root.note.textContent = "No key or description has these words.";
}

function isSearching() {
  return state.query.trim() !== "";
}

function wordsOf(text) {
  return text.toLowerCase().split(/[^\p{L}\p{N}]+/u).filter(Boolean);
}

// Each word of the query begins a word of the field.
function matches(field) {
  const words = wordsOf([field.place, field.title, field.meaning, field.also].join(" "));
  return wordsOf(state.query).every((wanted) => words.some((word) => word.startsWith(wanted)));
}

function isShown(field) {
  return !field.hidden && (field.inEntry || matches(field));
}

function withInner(fields) {
  const inner = (field) => (field.entries ?? []).flatMap((entry) => withInner([...entry.main, ...entry.more]));
  return fields.flatMap((field) => [field, ...inner(field)]);
}

function makeSection({ title, folds }) {
  const grid = element("div", { className: "f-grid" });
  const section = folds ? makeFold(title, title, grid) : element("section", {}, element("h3", {}, title), grid);
  section.update = ({ fields }) => {
    drawFields(grid, fields);
    section.hidden = [...grid.children].every((child) => child.hidden);
    section.summarise?.(fields.filter((field) => !field.hidden), isSearching());
  };
  return section;
}

// A part that folds. Its summary counts what is set and wrong in it, and a new mistake unfolds it.
function makeFold(id, title, content) {
  const [count, errors] = [element("span", { className: "f-count" }), element("span", { className: "f-errors" })];
  const summary = element("summary", {}, element("span", {}, title), count, errors);
  const fold = element("details", {}, summary, content);
  summary.onclick = () => state.opened[fold.open ? "delete" : "add"](id);
  fold.summarise = (fields, forceOpen) => {
    const set = fields.filter((field) => field.isSet).length;
    const wrong = withInner(fields).filter((field) => field.messages.some(({ tone }) => tone === "error")).length;
    if (wrong && !errors.textContent) state.opened.add(id);
    count.textContent = set ? `${set} set` : "";
    errors.textContent = wrong ? `${wrong} to correct` : "";
    fold.open = forceOpen || state.opened.has(id);
  };
  return fold;
}

function drawFields(grid, fields) {
  drawEach(grid, fields, (field) => `${field.widget} ${field.place}`, makeField);
}

function makeField(field) {
  const { place, title = "", label, meaning, widget } = field;
  const control = { text: makeText, lines: makeText, flag: makeFlag, list: makeList, unknown: makeUnknown }[widget](field);
  const heading = element("label", { htmlFor: `f:${place}`, title: meaning }, title, element("code", {}, label));
  const messages = element("div", { id: `f-messages:${place}` });
  const help = element("p", { className: "f-meaning" }, meaning);
  const parts = widget === "list" ? [help, messages, control] : [control, messages, help];
  const made = element("div", { className: `f-field f-${widget}` }, heading, ...parts);
  made.dataset.place = place;
  const input = widget === "list" ? null : control.querySelector("input, textarea");
  input?.setAttribute("aria-label", [title, label && `\`${place}\``].filter(Boolean).join(" "));
  input?.setAttribute("aria-describedby", messages.id);
  made.update = (field) => {
    made.hidden = !isShown(field) && !made.contains(document.activeElement);
    drawEach(messages, field.messages, ({ tone, text }) => tone + text, makeMessage);
    input?.setAttribute("aria-invalid", field.messages.some(({ tone }) => tone === "error"));
    control.update(field);
  };
  return made;
}

function makeMessage({ tone, text }) {
  return Object.assign(element("p", { className: `f-message f-${tone}` }, text), { update() {} });
}

function makeButton(text, name, onclick) {
  return element("button", { type: "button", ariaLabel: name, onclick }, text);
}

function makeText({ place, widget, choices = [] }) {
  const input = element(widget === "lines" ? "textarea" : "input", { id: `f:${place}`, spellcheck: false });
  input.autocomplete = "off";
  const box = element("div", { className: "f-box" }, input);
  const add = makeButton("+", `Make ${place} a weighted sum`, () => edit("add", place));
  add.title = "Make it a weighted sum";
  const control = element("div", { className: "f-row" }, box, add);
  let isTyping = false;
  const commit = () => {
    if (isTyping) edit("set", place, input.value);
    isTyping = false;
  };
  input.addEventListener("input", () => (isTyping = true));
  input.addEventListener("blur", commit);
  if (choices.length) {
    offerChoices(box, input, choices, (choice) => {
      input.value = choice;
      isTyping = true;
      commit();
    });
  }
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (widget === "text" || event.ctrlKey || event.metaKey)) commit();
  });
  control.update = (field) => {
    input.placeholder = field.placeholder;
    add.hidden = !field.canAdd;
    if (isTyping || state.pending.length || input.value === field.value) return;
    const wasSelected = input.selectionStart === 0 && input.selectionEnd === input.value.length;
    input.value = field.value;
    if (wasSelected && input === document.activeElement) input.select(); // Typing goes on replacing it.
  };
  return control;
}

// A list under a text field. It only suggests: what is typed stays, unless a choice is clicked or reached by the arrows.
function offerChoices(box, input, choices, choose) {
  const list = element("ul", { id: `${input.id}:choices`, role: "listbox", hidden: true, tabIndex: -1 });
  box.append(list);
  box.classList.add("f-choices");
  input.role = "combobox";
  input.setAttribute("aria-controls", list.id);
  let active = -1;
  const show = (offered) => {
    active = -1;
    list.replaceChildren(...offered.map((choice) => element("li", { role: "option", onclick: () => pick(choice) }, choice)));
    list.hidden = !offered.length;
    input.ariaExpanded = !list.hidden;
  };
  const pick = (choice) => {
    show([]);
    choose(choice);
  };
  show([]);
  list.onmousedown = (event) => event.preventDefault(); // The field keeps the focus.
  input.addEventListener("click", () => show(list.hidden ? choices : []));
  input.addEventListener("blur", () => show([]));
  input.addEventListener("input", () => {
    const typed = input.value.trim().toLowerCase();
    show(choices.filter((choice) => choice.toLowerCase().includes(typed)));
  });
  input.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      if (list.hidden) show(choices);
      active = Math.min(Math.max(active + step, 0), list.children.length - 1);
      [...list.children].forEach((option, index) => (option.ariaSelected = index === active));
      list.children[active].scrollIntoView({ block: "nearest" });
    } else if (["Enter", "Tab"].includes(event.key) && active >= 0) {
      pick(list.children[active].textContent);
    } else if (["Enter", "Escape"].includes(event.key)) {
      show([]);
    }
  });
}

function makeFlag({ place }) {
  const input = element("input", { type: "checkbox", id: `f:${place}` });
  input.onchange = () => edit("set", place, input.checked);
  const control = element("div", {}, input);
  control.update = ({ value }) => {
    if (!state.pending.length) input.checked = value;
  };
  return control;
}

function makeUnknown({ place }) {
  const value = element("code", {});
  const remove = makeButton("Remove", `Remove ${place}`, () => edit("remove", place));
  const control = element("div", { className: "f-row" }, value, remove);
  control.update = (field) => (value.textContent = field.value);
  return control;
}

function makeList({ place }) {
  const entries = element("div", {});
  const control = element("div", {}, entries, makeButton("Add", `Add to ${place}`, () => edit("add", place)));
  control.update = (field) => {
    entries.inert &&= state.pending.length > 0;
    drawEach(entries, field.entries, (entry) => entry.place, makeEntry);
  };
  return control;
}

function makeEntry({ place }) {
  const [main, more] = [element("div", { className: "f-grid" }), element("div", { className: "f-grid" })];
  const fold = makeFold(place, "Reward, environment and more", more);
  const remove = makeButton("Remove", `Remove ${place}`, () => {
    made.parentElement.inert = true; // The later entries get other places, so nothing may be typed until they have.
    edit("remove", place);
  });
  const heading = element("div", { className: "f-row" }, element("code", {}, place), remove);
  const made = element("div", { className: "f-entry" }, heading, main, fold);
  const inEntry = (fields) => fields.map((field) => ({ ...field, inEntry: true }));
  made.update = (entry) => {
    drawFields(main, inEntry(entry.main));
    drawFields(more, inEntry(entry.more));
    fold.hidden = !entry.more.length;
    fold.summarise(entry.more, false);
  };
  return made;
}
