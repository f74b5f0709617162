const MAX_STAGE_HEIGHT_FRACTION = 0.75;
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const PAN_STEP = 40;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/**
 * Two images behind a stage of fixed size.
 *
 * The divider is positioned on the stage, and both images by one shared `centre`, so zooming and
 * panning move neither the divider nor one image against the other. All other state is read from
 * the controls, which a browser may restore after Back.
 */
class Viewer {
  mode = "split";
  centre = { x: 0.5, y: 0.5 };  // The point at the middle of the stage, as fractions of the image.
  drag = null;
  missingUrls = new Set();

  constructor(root) {
    this.root = root;
    this.data = JSON.parse(root.querySelector("script").textContent);
    this.controls = Object.fromEntries([...root.querySelectorAll("[name]")].map(c => [c.name, c]));
    this.stage = root.querySelector(".stage");
    this.images = ["left", "right"].map(side => root.querySelector(`.${side} img`));

    for (const { name } of this.data.cases) this.controls.case.add(new Option(name));
    for (const { name } of this.data.sources) {
      this.controls.left.add(new Option(name));
      this.controls.right.add(new Option(name));
    }
    this.controls.right.selectedIndex = 1;
    this.addListeners();
    this.render();
  }

  addListeners() {
    this.root.addEventListener("input", ({ target }) => {
      if (target === this.controls.divider) this.mode = "split";
      this.render();
    });
    this.root.addEventListener("click", ({ target: { dataset } }) => {
      this.mode = dataset.mode ?? this.mode;
      if (dataset.quantile) {
        this.controls.case.selectedIndex = this.getSource("left").quantiles[dataset.quantile];
      }
      this.render();
    });
    this.stage.addEventListener("pointerdown", event => this.startDrag(event));
    this.stage.addEventListener("pointermove", event => this.continueDrag(event));
    this.stage.addEventListener("lostpointercapture", () => { this.drag = null; });
    this.stage.addEventListener("keydown", event => {
      if (!(event.key in PAN_KEYS) || !this.canPan) return;
      event.preventDefault();
      this.pan(...PAN_KEYS[event.key].map(sign => sign * PAN_STEP));
    });
    for (const image of this.images) {
      image.addEventListener("error", () => {
        this.missingUrls.add(image.getAttribute("src"));
        this.render();
      });
    }
    addEventListener("resize", () => this.render());
    addEventListener("pageshow", () => setTimeout(() => this.render()));
  }

  getSource(side) {
    return this.data.sources[this.controls[side].selectedIndex];
  }

  /** The sizes of the stage and of the zoomed image, in CSS pixels. */
  computeLayout() {
    const [width, height] = this.data.cases[this.controls.case.selectedIndex].size;
    const maxStageHeight = MAX_STAGE_HEIGHT_FRACTION * document.documentElement.clientHeight;
    const fitScale = Math.min(this.root.clientWidth / width, maxStageHeight / height);
    const zoom = this.controls.zoom.value;
    const realScale = 1 / devicePixelRatio;
    // A factor applies to real pixels, or to the fitted image if that is already enlarged.
    const scale = { fit: fitScale, real: realScale }[zoom] ?? zoom * Math.max(realScale, fitScale);
    return {
      stage: { x: width * fitScale, y: height * fitScale },
      image: { x: width * scale, y: height * scale },
      isReduced: scale * devicePixelRatio < 1,
    };
  }

  get canPan() {
    const { stage, image } = this.computeLayout();
    return image.x > stage.x + 1;
  }

  pan(deltaX, deltaY) {
    const { image } = this.computeLayout();
    const centre = this.clampCentre(this.centre);
    this.centre = this.clampCentre({ x: centre.x - deltaX / image.x, y: centre.y - deltaY / image.y });
    this.render();
  }

  /** The point nearest to `centre` at which the image covers the stage, or else is centred. */
  clampCentre(centre) {
    const { stage, image } = this.computeLayout();
    const clampAxis = axis => {
      const margin = Math.min(0.5, stage[axis] / image[axis] / 2);
      return clamp(centre[axis], margin, 1 - margin);
    };
    return { x: clampAxis("x"), y: clampAxis("y") };
  }

  startDrag(event) {
    if (!event.isPrimary || event.button !== 0) return;
    const movesDivider = event.target.matches(".divider") || !this.canPan;
    this.drag = { movesDivider, x: event.clientX, y: event.clientY };
    this.stage.setPointerCapture(event.pointerId);
    // A touch may yet turn out to scroll the page.
    if (event.pointerType === "mouse") this.continueDrag(event);
  }

  continueDrag({ isPrimary, clientX, clientY }) {
    if (!this.drag || !isPrimary) return;
    if (!this.drag.movesDivider) {
      this.pan(clientX - this.drag.x, clientY - this.drag.y);
      Object.assign(this.drag, { x: clientX, y: clientY });
    } else if (this.mode === "split") {
      const { left, width } = this.stage.getBoundingClientRect();
      this.controls.divider.value = 100 * (clientX - left) / width;
      this.render();
    }
  }

  render() {
    this.renderImages();
    this.renderGeometry();
    for (const button of this.root.querySelectorAll("[data-mode]")) {
      button.ariaPressed = button.dataset.mode === this.mode;
    }
    for (const button of this.root.querySelectorAll("[data-quantile]")) {
      button.disabled = this.getSource("left").quantiles?.[button.dataset.quantile] === undefined;
    }
  }

  renderImages() {
    const left = this.getSource("left");
    const right = this.getSource("right");
    const truth = this.data.sources.at(-1);
    const sources = {
      split: [left, right],
      left: [left, left],
      right: [right, right],
      truth: [truth, truth],
      error: [left, truth],
    }[this.mode];
    const caseIndex = this.controls.case.selectedIndex;
    let hasMissingFile = false;
    const captions = sources.map(({ name, files, scores }, side) => {
      const url = files[caseIndex] && this.root.dataset.imageDirectory + files[caseIndex];
      const image = this.images[side];
      if (url && image.getAttribute("src") !== url) image.src = url;
      image.hidden = !url || this.missingUrls.has(url);
      hasMissingFile ||= this.missingUrls.has(url);
      const score = scores ? `, ${this.data.metric} ${scores[caseIndex]}` : "";
      return name + score + (image.hidden ? " (no image)" : "");
    });
    if (this.mode !== "split") {
      captions[1] = this.mode === "error" ? "Its absolute error, multiplied by 3" : "";
    }
    this.root.querySelectorAll(".captions span").forEach((element, side) => {
      element.textContent = captions[side];
    });
    this.root.querySelector(".missing-images").hidden = !hasMissingFile;
  }

  renderGeometry() {
    const { stage, image, isReduced } = this.computeLayout();
    const centre = this.clampCentre(this.centre);
    const lengths = {
      "--stage-width": stage.x,
      "--stage-height": stage.y,
      "--image-width": image.x,
      "--image-height": image.y,
      "--image-left": stage.x / 2 - centre.x * image.x,
      "--image-top": stage.y / 2 - centre.y * image.y,
      "--divider": stage.x * (this.mode === "split" ? this.controls.divider.value / 100 : 1),
    };
    for (const [name, length] of Object.entries(lengths)) {
      this.root.style.setProperty(name, `${length}px`);
    }
    this.stage.dataset.showing = this.mode;
    this.stage.classList.toggle("reduced", isReduced);
    this.stage.classList.toggle("pannable", this.canPan);
  }
}

for (const root of document.querySelectorAll(".viewer")) new Viewer(root);
