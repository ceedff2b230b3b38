// Elements and controls. Strings become text nodes: nothing on this page is parsed as HTML.

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return made;
}

/** A select whose handler is given the index chosen. */
function choice(id, labels, chosen, changed) {
  const options = labels.map((label, index) => new Option(label, index, false, index === chosen));
  return element("select", { id, onchange: (event) => changed(Number(event.target.value)) }, options);
}

const labelled = (words, ...controls) => element("label", {}, words, controls);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const indices = (count) => Array.from({ length: count }, (_, index) => index);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sizesText = (axes, point) => axes.map((axis, index) => `${axis}=${point[index]}`).join(" ");
const spanText = (low, high) => (low === high ? `${low}` : `${low}..${high}`);

function addCopyButton(block) {
  const text = block.querySelector("pre");
  const button = element("button", {}, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP.
      getSelection().selectAllChildren(text);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  block.append(button);
  return block;
}
